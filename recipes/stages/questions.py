"""Read multiple-choice questions in JCommonsenseQA's format: question, choice0, choice1 ..., and label."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from .records import RecordFile, field, keys_of


class Question(NamedTuple):
    text: str
    choices: list[str]
    label: int


class QuestionFile(RecordFile):
    def __init__(self, path: str, encoding: str = "auto") -> None:
        super().__init__(path, ["question"], encoding)
        self._choices = 0

    def questions(self) -> list[Question]:
        found = list(self.read(self.question_of))
        if not found:
            raise self.refusal()
        return found

    def question_of(self, record: Any) -> Question:
        if isinstance(record, str):
            raise ValueError("it is plain text, not a record with a question, choices and a label")
        numbered = (field(record, f"choice{number}") for number in itertools.count())
        listed = field(record, "choices") or list(itertools.takewhile(lambda one: one is not None, numbered))
        if field(record, "question") is None or not isinstance(listed, list) or len(listed) < 2:
            raise ValueError(f'it has the keys {keys_of(record)}, not "question", "choice0", "choice1" and so on')
        choices = [self.text(str(one) if isinstance(one, (int, float)) else one, "choice") for one in listed]
        question, label = self.text(field(record, "question"), "question"), field(record, "label")
        try:
            right = range(len(choices)).index(float(str(label)))  # type: ignore[arg-type]  # a spreadsheet's 2.0
        except ValueError:
            raise ValueError(f'its "label" is {label}, not a number from 0 to {len(choices) - 1}') from None
        if not (question and all(choices)):
            raise ValueError("its question, or one of its choices, is empty")
        self._choices = self._choices or len(choices)
        if len(choices) != self._choices:
            raise ValueError(f"it has {len(choices)} choices, and the first question {self._choices}")
        return Question(question, choices, right)
