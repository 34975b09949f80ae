"""Read the documents of a text or JSONL file, however it was saved."""

from __future__ import annotations

import io
import itertools
import json
import os
import re
from typing import Iterator

from ...core.encoding import READ_ERRORS, SAMPLE_BYTES, detect_encoding, is_binary, open_bytes
from ...core.errors import UserError

LONGEST_LINE = 16 << 20  # characters
_LINES_TO_TELL_FORMAT = 20
_LINES_TO_CHECK = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")


class CorpusFile:
    """Iterates over documents. Lines that cannot be used are noted in `bad_lines` and `first_problem`."""

    def __init__(self, path: str, text_field: str = "text", encoding: str = "auto") -> None:
        self.path = path
        self.bad_lines = 0
        self.first_problem = ""
        self._text_field = text_field
        self._encoding = encoding

    def __iter__(self) -> Iterator[str]:
        try:
            lines = self._lines()
            head = list(itertools.islice(lines, _LINES_TO_TELL_FORMAT))
            is_jsonl = self._is_jsonl([line for _, line in head])
            for number, line in itertools.chain(head, lines):
                try:
                    text = self._text_of(line) if is_jsonl else line
                    if _SURROGATE.search(text):
                        raise ValueError(f"it is not valid {self._encoding}")
                except ValueError as problem:
                    self._note_bad_line(number, str(problem))
                    continue
                if text := text.replace("\r\n", "\n").replace("\0", "").strip():
                    yield text
        except FileNotFoundError:
            raise UserError(f"The data file {self.path} does not exist.") from None
        except UnicodeError as error:
            raise UserError(f"The data file {self.path} is not valid {self._encoding}: {error}.") from None
        except READ_ERRORS as error:
            raise UserError(
                f"Cannot read the data file {self.path}: {getattr(error, 'strerror', '') or error}."
            ) from None

    def refusal(self) -> UserError:
        """Why this file gave no document."""
        if self.bad_lines:
            return UserError(f"The data file {self.path} has no usable text. {self.first_problem}.")
        return UserError(f"The data file {self.path} is empty: it holds no text.")

    def _note_bad_line(self, number: int, problem: str) -> None:
        self.bad_lines += 1
        self.first_problem = self.first_problem or f"Line {number}: {problem}"
        if self.bad_lines == number >= _LINES_TO_CHECK:  # no need to read gigabytes of the same
            raise self.refusal()

    def _lines(self) -> Iterator[tuple[int, str]]:
        if os.path.isdir(self.path):
            raise UserError(f"{self.path} is a folder. Name the text or JSONL files in it.")
        self._encoding = self._choose_encoding()
        with io.TextIOWrapper(open_bytes(self.path), self._encoding, "surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise UserError(f"Line {number} of {self.path} is over the limit of {LONGEST_LINE:,} characters.")
                # Joining files leaves byte order marks in the middle, and DOS editors a Ctrl-Z at the end.
                if line := line.lstrip("\ufeff").rstrip("\x1a").strip():
                    yield number, line

    def _choose_encoding(self) -> str:
        with open_bytes(self.path) as file:
            sample = file.read(SAMPLE_BYTES)
        encoding = detect_encoding(sample) if self._encoding == "auto" else self._encoding
        if is_binary(sample, encoding):
            raise UserError(f"The data file {self.path} is binary, not text or JSONL.")
        if encoding is None:
            raise UserError(
                f"The data file {self.path} is not UTF-8, and its encoding is not clear from its bytes. "
                "Save it as UTF-8, or name the encoding, such as cp932 or cp1252, with `init --encoding`."
            )
        return encoding

    def _is_jsonl(self, head: list[str]) -> bool:
        name = re.sub(r"\.gz$", "", self.path.lower())
        if name.endswith((".csv", ".tsv")):
            raise UserError(f"The data file {self.path} is a table. Save its text column as text or JSONL.")
        if head and (head[0] in ("[", "{") or re.match(r'\[\s*\{\s*("|$)', head[0])):
            raise UserError(f"The data file {self.path} is one JSON value. Save it as JSONL, with an object a line.")
        records = sum(line.startswith("{") and line.endswith(("}", "},")) for line in head)
        return name.endswith((".jsonl", ".ndjson", ".json")) or records * 2 > len(head)

    def _text_of(self, line: str) -> str:
        try:
            record = json.loads(line.rstrip(","), strict=False)
        except (ValueError, RecursionError):
            raise ValueError("it is not valid JSON") from None
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        wanted = self._text_field
        key = (
            wanted if wanted in record else next((key for key in record if key.strip().lower() == wanted.lower()), None)
        )
        if key is None:
            raise ValueError(
                f'it has no "{wanted}" key, only {", ".join(list(record)[:8]) or "none"}. '
                "Name the right one with `init --text-field`, or as text_field in the config"
            )
        if not isinstance(record[key], str):
            raise ValueError(f'its "{key}" is not a string')
        return str(record[key])


def check_corpus(path: str, text_field: str = "text", encoding: str = "auto") -> None:
    """Refuse a file that yields no document, reading only its start."""
    corpus = CorpusFile(path, text_field, encoding)
    if next(iter(corpus), None) is None:
        raise corpus.refusal()
