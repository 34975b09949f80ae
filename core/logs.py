"""Read logs however they were saved, in pieces, so that size does not matter."""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .encoding import READ_ERRORS, SAMPLE_BYTES, detect_encoding, is_binary, open_bytes
from .errors import UserError
from .storage import absolute

_CHUNK_BYTES = 1 << 20
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt", ".gz")
_MOST_FILES = 4096


class Log(NamedTuple):
    source: str
    chunks: Iterable[bytes]  # UTF-8, cut anywhere
    first_line: int = 1


def log_of_text(source: str, text: str) -> Log:
    return Log(source, [text.encode(errors="replace")])


def open_logs(name: str) -> list[Log]:
    """The log in a file or on standard input (`-`), or the logs in a folder."""
    if name == "-":
        return [Log("stdin", _as_utf8(sys.stdin.buffer, "Standard input"))]
    path = absolute(name)
    if not os.path.exists(path):
        raise UserError(f"There is no file, folder or run called {name}.")
    if not path.is_dir():
        return [Log(name, _read_file(path))]
    files = sorted(file for file in path.rglob("*") if file.suffix in _LOG_SUFFIXES and _has_content(file))
    if not files:
        raise UserError(f"{name} holds no logs: no {', '.join(_LOG_SUFFIXES)} file with anything in it.")
    if len(files) > _MOST_FILES:
        raise UserError(f"{name} holds {len(files)} logs, and the limit is {_MOST_FILES}. Name a smaller folder.")
    return [Log(str(file), _skipping_unreadable(_read_file(file))) for file in files]


def log_from(path: Path, offset: int) -> Log:
    """A UTF-8 log from a byte on, with its lines numbered as in the whole file. It may be empty or missing."""
    earlier = sum(chunk.count(b"\n") for chunk in _byte_range(path, 0, offset))
    return Log(str(path), _byte_range(path, offset, sys.maxsize), earlier + 1)


def _byte_range(path: Path, start: int, end: int) -> Iterator[bytes]:
    if _has_content(path):
        with path.open("rb") as file:
            file.seek(start)
            while chunk := file.read(min(_CHUNK_BYTES, end - file.tell())):
                yield chunk


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _skipping_unreadable(chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks
    except UserError:
        return


def _read_file(path: Path) -> Iterator[bytes]:
    try:
        # A pipe, as from <(command), cannot be opened twice to look for gzip.
        with open_bytes(str(path)) if path.is_file() else path.open("rb") as file:
            yield from _as_utf8(file, str(path))
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _as_utf8(file: BinaryIO, name: str) -> Iterator[bytes]:
    chunk = file.read(SAMPLE_BYTES)
    if not chunk.strip():
        raise UserError(f"{name} is empty.")
    encoding = detect_encoding(chunk)
    # A crash on a network file system leaves runs of NUL in a log that is otherwise text.
    if is_binary(chunk.replace(b"\0" * 8, b"") or chunk, encoding):
        raise UserError(f"{name} is a binary file, not a log.")
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding and encoding != "utf-8" else None
    while chunk:
        yield decoder.decode(chunk).encode() if decoder else chunk
        chunk = file.read(_CHUNK_BYTES)
