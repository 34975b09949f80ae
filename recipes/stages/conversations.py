"""Read instruction data, in any of its common shapes, as lists of messages."""

from __future__ import annotations

import json
import re
from typing import Any, Dict, Iterator, List

from .records import RecordFile, field, keys_of

Messages = List[Dict[str, str]]

_CHAT = ("messages", "conversations", "conversation")
_QUESTION = ("instruction", "prompt", "question")
_CONTEXT = ("input", "context")
_ANSWER = ("output", "response", "completion", "answer")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    "system": "system",
}
_GUANACO_TURN = re.compile(r"### ?(Human|Assistant):")


class ConversationFile(RecordFile):
    def __init__(self, path: str, encoding: str = "auto") -> None:
        super().__init__(path, (*_CHAT, *_QUESTION, *_ANSWER, "text"), encoding)

    def __iter__(self) -> Iterator[Messages]:
        return self.read(self.messages_of)

    def messages_of(self, record: Any) -> Messages:
        record = {"text": record} if isinstance(record, str) else record
        turns = [(role, self.text(content, role)) for role, content in self._turns(record)]
        while turns and not (turns[-1][0] == "assistant" and turns[-1][1]):
            turns.pop()  # Guanaco's often end with a question that nobody answered
        if not turns:
            raise ValueError("it has no answer")
        if not any(role == "user" and content for role, content in turns):
            raise ValueError("it has no question")
        return [{"role": role, "content": content} for role, content in turns if content]

    def _turns(self, record: dict[str, Any]) -> list[tuple[str, Any]]:
        if (chat := field(record, *_CHAT)) is not None:
            return _chat_turns(chat)
        asked = [self.text(part, names[0]) for names in (_QUESTION, _CONTEXT) if (part := field(record, *names))]
        answer = field(record, *_ANSWER)
        if asked and answer is not None:
            system = [("system", part)] if (part := field(record, "system", "system_prompt")) else []
            is_number = isinstance(answer, (int, float))
            question = "\n\n".join(filter(None, asked))
            return [*system, ("user", question), ("assistant", str(answer) if is_number else answer)]
        parts = _GUANACO_TURN.split(str(field(record, "text") or ""))
        if len(parts) > 1:
            return [(_ROLES[speaker.lower()], content) for speaker, content in zip(parts[1::2], parts[2::2])]
        raise ValueError(
            f'it has the keys {keys_of(record)}, but no "instruction" with an "output" or "response", '
            'no "messages", and no "text" with "### Human:"'
        )


def _chat_turns(chat: Any) -> list[tuple[str, Any]]:
    turns = json.loads(chat) if isinstance(chat, str) else chat  # a table's cell
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("its messages are not a list of objects")
    speakers = [str(field(turn, "role", "from")).lower() for turn in turns]
    if unknown := next((speaker for speaker in speakers if speaker not in _ROLES), None):
        raise ValueError(f'one of its messages has the role "{unknown}", not system, user or assistant')
    return [(_ROLES[who], field(turn, "content", "value", "text")) for who, turn in zip(speakers, turns)]
