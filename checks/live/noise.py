"""What one line of a log is worth, at a glance: for folding and colouring. Verdicts are `explain`'s."""

import re
from functools import cache
from typing import NamedTuple

from ..logs.lines import TRACEBACK, read_line
from ..logs.signatures import Signature, signatures

_DEPRECATION = re.compile(r"\b(?:Future|Deprecation|PendingDeprecation)Warning: |^\s+warnings\.warn\($")
_ERROR = re.compile(rf"{re.escape(TRACEBACK)}|\w(?:Error|Exception): |\b(?:ERROR|FATAL|CRITICAL)\b|\berror: ")


class Glance(NamedTuple):
    rank: int | None
    body: str  # without the launchers' prefixes
    noise: str  # why it is harmless; empty if that is not known
    is_error: bool


def glance_at(text: str) -> Glance:
    line = read_line(text)
    noise = next((one.title for one in _harmless() if _matches(one, line.body)), "")
    noise = noise or ("A library announces a change to come" if _DEPRECATION.search(line.body) else "")
    return Glance(rank_of(text), line.body, noise, not noise and _ERROR.search(line.body) is not None)


def rank_of(text: str) -> int | None:
    line = read_line(text)
    return line.task if line.rank is None else line.rank


def _matches(signature: Signature, body: str) -> bool:
    for keyword in signature.keywords:
        if keyword in body:
            return bool(re.search(signature.pattern, body.strip()))
    return False


@cache
def _harmless() -> list[Signature]:
    """Those that need no other line to be sure."""
    return [
        one
        for one in signatures()
        if one.role == "harmless" and not (one.after or one.before or one.raised_in or one.unless or "{" in one.title)
    ]
