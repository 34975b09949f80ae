"""Read one log into its notable events: known messages, and errors that match none."""

import re
from functools import cache
from typing import Literal

from msgspec import Struct

from ...core.logs import Log
from ...core.text import mask_passwords
from ..findings import Evidence
from .scan import Scanner
from .signatures import Role, Signature, signatures

# exception: ends a traceback, or is a compiler's. complaint: merely says "error".
Kind = Role | Literal["exception", "complaint"]

_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = "Exception ignored "
_ERROR_WORDS = ("Error", "Exception", "error", "ERROR", "fatal", "FATAL", "command not found", "what():")
_LONGEST_TRACEBACK = 2000
_MESSAGE_LINES = 12
_MOST_UNKNOWN = 5

# What torchrun, srun, mpirun, Docker and time-stampers put before a line.
_PREFIX = re.compile(
    r"^(?:\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std(?:out|err)>: ?| *\d+: |#\d+ \d+\.\d+ |\d{4}-\d\d-\d\dT[\d:.]+Z )+"
)
_RANK = re.compile(r"^\[(?:rank|default)(\d+)\]|^\[\d+,(\d+)\]<|^ *(\d+): ")
_ENDS_TRACEBACK = re.compile(r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*[a-z]\w*|(?<=\.)[a-z]\w+)(?::(?: |$)|$)")
_EXCEPTION = re.compile(r"(?:[A-Za-z_]\w*\.)*\w*(?:Error|Exception): |what\(\): ")
_COMPILER_ERROR = re.compile(
    r"\.(?:c|cc|cpp|cu|cuh|h|hpp)(?::\d+){1,2}: (?:fatal )?error: |\(\d+\): (?:fatal )?error\b"
)
_COMPLAINT = re.compile(
    r"^(?:ERROR|FATAL|[Ee]rror|fatal)\b ?:|^[\w./-]+: (?:fatal )?error: |\[ERROR\]|: command not found"
)


class Event(Struct, kw_only=True):
    kind: Kind
    evidence: Evidence
    signature: Signature | None = None
    values: dict[str, str] = {}
    rank: str | None = None
    count: int = 1


@cache
def _keywords() -> tuple[str, ...]:
    known = (keyword for signature in signatures() for keyword in signature.keywords)
    return tuple(dict.fromkeys([_TRACEBACK, *_CHAINED, _IGNORED, *_ERROR_WORDS, *known]))


def read_events(log: Log) -> list[Event]:
    """In the log's order. Repeats are counted on their first event."""
    return _Reader(log).read()


class _Reader:
    def __init__(self, log: Log) -> None:
        self._source = log.source
        self._scanner = Scanner(log, _keywords())
        self._events: dict[str, Event] = {}
        self._traceback: tuple[int, int] | None = None  # line and indent of the open one's heading
        self._ignore_exception = False
        self._chained = False
        self._open_exception: tuple[str, int] | None = None  # an unknown one that the next lines may explain

    def read(self) -> list[Event]:
        for number, line in self._scanner:
            self._read_line(number, line)
            if self._traceback and number - self._traceback[0] > _LONGEST_TRACEBACK:
                self._traceback = None
            self._scanner.follow = self._traceback is not None
        return list(self._events.values())

    def _read_line(self, number: int, line: str) -> None:
        body = _PREFIX.sub("", line)
        text = body.strip()
        indent = len(body) - len(body.lstrip())
        if _TRACEBACK in text:
            if not self._chained:
                self._open_exception = None
            self._traceback = (number, indent if text.startswith(_TRACEBACK) else 0)
            return
        if text.startswith(_CHAINED):
            self._chained = True
            return
        if text.startswith(_IGNORED):
            self._ignore_exception = True
            return
        if self._traceback and (indent > self._traceback[1] + 1 or not text):
            return  # source code quoted in the traceback
        ends_traceback = self._traceback is not None and _ENDS_TRACEBACK.match(text) is not None
        is_exception = ends_traceback or _EXCEPTION.match(text) is not None
        if not (is_exception and self._ignore_exception):
            self._classify(number, line, text, is_exception)
        if is_exception:
            self._traceback, self._chained, self._ignore_exception = None, False, False

    def _classify(self, number: int, line: str, text: str, is_exception: bool) -> None:
        if match := self._match(text):
            signature, values = match
            if signature.role == "cause" and self._open_exception:
                # The known message is this exception's own later line, or the next link of its chain.
                if self._chained or self._continues_message(number):
                    self._events.pop(self._open_exception[0], None)
                self._open_exception = None
            self._record(signature.id, signature.role, number, line, signature, values)
        elif self._continues_message(number):
            return
        elif is_exception or _COMPILER_ERROR.search(text):
            if self._record_unknown("exception", number, line, text) and self._traceback:
                self._open_exception = (
                    self._open_exception if self._chained and self._open_exception else (text, number)
                )
        elif _COMPLAINT.search(text):
            self._record_unknown("complaint", number, line, text)

    def _continues_message(self, number: int) -> bool:
        """NCCL's errors, among others, run on for several lines that each look like an exception."""
        opened = self._open_exception
        return opened is not None and self._traceback is None and number - opened[1] <= _MESSAGE_LINES

    def _match(self, text: str) -> tuple[Signature, dict[str, str]] | None:
        for signature in _candidates(text):
            found = re.search(signature.pattern, text)
            if found and (not signature.after or re.search(signature.after, self._scanner.context())):
                return signature, {name: mask_passwords(value) for name, value in found.groupdict().items() if value}
        return None

    def _record_unknown(self, kind: Kind, number: int, line: str, text: str) -> bool:
        is_new = text not in self._events
        if is_new and sum(event.kind == kind for event in self._events.values()) >= _MOST_UNKNOWN:
            return False
        self._record(text, kind, number, line, None, {})
        return is_new

    def _record(
        self, key: str, kind: Kind, number: int, line: str, signature: Signature | None, values: dict[str, str]
    ) -> None:
        if key in self._events:
            self._events[key].count += 1
            return
        rank = _RANK.match(line)
        self._events[key] = Event(
            kind=kind,
            evidence=Evidence(source=self._source, line=number, text=mask_passwords(line.strip())[:2000]),
            signature=signature,
            values=values,
            rank=rank[rank.lastindex or 0] if rank else None,
        )


def _candidates(text: str) -> list[Signature]:
    return [signature for signature in signatures() if any(keyword in text for keyword in signature.keywords)]
