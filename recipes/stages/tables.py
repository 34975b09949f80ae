"""Read the rows of a CSV or TSV file, as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from typing import Iterable, Iterator, Sequence, Tuple

_SEPARATORS = (",", "\t", ";", "|")
_LINES_TO_FIND_HEADER = 30
_NONE = "\x1f"  # in a table of one column, a comma is text
_LONGEST_CELL = 16 << 20

_Line = Tuple[int, str]


def table_rows(lines: Iterator[_Line], wanted: Sequence[str]) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row with its line number. The header is the first line that names one of the `wanted` columns."""
    csv.field_size_limit(_LONGEST_CELL)
    head = list(itertools.islice(lines, _LINES_TO_FIND_HEADER))
    start, separator, names = _find_header([line for _, line in head], wanted)
    for number, cells in _split_rows(itertools.chain(head[start + 1 :], lines), separator if names[1:] else _NONE):
        if [cell.strip() for cell in cells] == names or not any(cell.strip() for cell in cells):
            continue  # joining files repeats the header
        if any(cell.strip() for cell in cells[len(names) :]):
            yield number, ValueError(f"it has {len(cells)} cells under a header of {len(names)}")
        else:
            yield number, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _find_header(head: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    candidates = [
        (
            index,
            separator,
            [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))],
        )
        for index, line in enumerate(head)
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True)
        if line.strip()
    ]
    lowered = {name.lower() for name in wanted}
    named = (one for one in candidates if lowered.intersection(name.lower() for name in one[2]))
    return next(named, candidates[0] if candidates else (0, ",", []))


def _split_rows(lines: Iterable[_Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    source = iter(lines)
    again: deque[_Line] = deque()
    taken: list[_Line] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error:
            number, last = taken[-1]
            if (trimmed := re.sub(f'" +(?={re.escape(separator)}|$)', '"', last)) != last:
                again.extendleft(reversed([*taken[:-1], (number, trimmed)]))
            else:
                # The quote was plain text, as in most TSV files. It must not swallow the rows after it.
                yield taken[0][0], taken[0][1].rstrip("\n").split(separator)
                again.extendleft(reversed(taken[1:]))
            taken.clear()
