"""Pick out the lines of a log that hold a keyword, without looking at the rest in Python."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache

from ahocorasick_rs import BytesAhoCorasick

from ...core.logs import Log
from ...core.text import printable

_CONTEXT_BYTES = 6000
_LONGEST_LINE = 1 << 20
# Of a longer line, such as hours of progress bar, only this much around its keyword is read.
_LINE_WINDOW = 4000


@cache
def _automaton(keywords: tuple[str, ...]) -> BytesAhoCorasick:
    return BytesAhoCorasick([keyword.encode() for keyword in keywords])


class Scanner:
    """Iterates over (line number, text). Set `follow` to be given the next line whatever it holds."""

    def __init__(self, log: Log, keywords: tuple[str, ...]) -> None:
        self.follow = False
        self._log = log
        self._automaton = _automaton(keywords)
        self._earlier = b""
        self._block = b""
        self._line_end = 0

    def context(self) -> str:
        """The current line and what came just before it."""
        start = self._line_end - _CONTEXT_BYTES
        data = self._block[max(0, start) : self._line_end]
        return _decode(self._earlier[start:] + data if start < 0 else data)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        number = self._log.first_line
        for block in _whole_lines(self._log.chunks):
            self._earlier, self._block = (self._earlier + self._block[-_CONTEXT_BYTES:])[-_CONTEXT_BYTES:], block
            hits = [start for _, start, _ in self._automaton.find_matches_as_indexes(block)]
            position = counted = 0
            while position < len(block):
                following = bisect_left(hits, position)
                if not self.follow and following == len(hits):
                    break
                hit = position if self.follow else hits[following]
                start = max(position, block.rfind(b"\n", position, hit) + 1, hit - _LINE_WINDOW)
                end = block.find(b"\n", hit, hit + _LINE_WINDOW)
                self._line_end = end = end if end >= 0 else min(len(block), hit + _LINE_WINDOW)
                number += block.count(b"\n", counted, start)
                counted, position = start, end + 1
                for part in block[start:end].rstrip(b"\r").split(b"\r"):
                    yield number, _decode(part)
            number += block.count(b"\n", counted)


def _decode(data: bytes) -> str:
    return printable(data.decode(errors="replace"))


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > _LONGEST_LINE:
            cut = len(data) - _LINE_WINDOW
        rest = data[cut:]
        if cut:
            yield data[:cut]
    if rest:
        yield rest
