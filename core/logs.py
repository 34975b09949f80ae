"""Read logs however they were saved, in pieces, so that size does not matter."""

import gzip
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .encoding import READ_ERRORS, SAMPLE_BYTES, ToUtf8, check_unpacking, detect_encoding, is_binary
from .errors import UserError
from .storage import absolute

_CHUNK_BYTES = 1 << 20
_MOST_FILES = 4096
# With those of PBS (job.o123), PJM (stderr.1.0), mpirun (rank.0/stderr) and log rotation.
_LOG_NAME = re.compile(
    r"(?i)(?:\.(?:log|out|err|txt|stats|ou|er|[oe]\d+)|(?:^|[._-])(?:std(?:out|err)|log|output))(?:[._-]\d+)*(?:\.gz)?$"
)
_NOT_A_LOG = re.compile(r"(?i)(?:requirements.*|merges|vocab|cmakelists|licen[cs]e|readme)\.txt")
_NOT_SEARCHED = ("site-packages", "node_modules", "__pycache__")
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"PK\x03\x04": "zip"}


class Log(NamedTuple):
    source: str
    chunks: Iterable[bytes]  # UTF-8, cut anywhere
    first_line: int = 1
    size: int | None = None  # on disk
    problems: Sequence[str] = ()  # why a folder's file was not read to its end, once `chunks` has been tried


class _NoLog(UserError):
    """In a folder, such a file is passed over."""


def log_of_text(source: str, text: str) -> Log:
    return Log(source, [text.encode(errors="replace")])


def count_lines(data: bytes) -> int:
    """Several times quicker than bytes.count, which does not use memchr."""
    return len(data) - len(data.replace(b"\n", b""))


def decode_line(data: bytes) -> str:
    """A compiler on Windows writes its code page into a log that is otherwise UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp932" if detect_encoding(data) == "cp932" else "utf-8", errors="replace")


def open_logs(name: str, on_read: Callable[[int], object] = lambda _: None) -> list[Log]:
    """The log in a file or on standard input (`-`), or the logs in a folder.

    Nothing is read yet. `on_read` is then told of each further number of bytes, and may raise to end the reading.
    """
    if name == "-":
        return [Log("stdin", _read_stream(sys.stdin.buffer, "Standard input", on_read))]
    path = absolute(name)
    if not os.path.exists(path):
        raise UserError(f"There is no file, folder or run called {name}.")
    if not path.is_dir():
        return [Log(name, _read_file(path, on_read), size=path.stat().st_size if path.is_file() else None)]
    return _folders_logs(_logs_in(path, name), name, on_read)


def _folders_logs(files: list[Path], name: str, on_read: Callable[[int], object]) -> list[Log]:
    """One that cannot be read does not keep the others from being explained."""
    failures: set[Path] = set()

    def chunks(file: Path, problems: list[str]) -> Iterator[bytes]:
        try:
            yield from _read_file(file, on_read)
        except UserError as error:
            failures.add(file)
            if len(failures) == len(files):  # or it would seem that the logs hold no error
                raise UserError(f"No log in {name} can be read. {error}") from None
            if not isinstance(error, _NoLog):
                problems.append(str(error))

    noted: dict[Path, list[str]] = {file: [] for file in files}
    return [Log(str(file), chunks(file, noted[file]), size=file.stat().st_size, problems=noted[file]) for file in files]


def _logs_in(folder: Path, name: str) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [one for one in folders if not one.startswith(".") and one not in _NOT_SEARCHED]
        named = (Path(parent, one) for one in names if _LOG_NAME.search(one) and not _NOT_A_LOG.fullmatch(one))
        files += filter(_has_content, named)
        if len(files) > _MOST_FILES:
            raise UserError(f"{name} holds over {_MOST_FILES} logs, which is the limit. Name a smaller folder.")
    if not files:
        raise UserError(f"{name} holds no logs: no file such as *.log, *.out, *.err or stderr with anything in it.")
    # rank2 before rank10
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(file)))


def log_from(path: Path, offset: int) -> Log:
    """A UTF-8 log from a byte on, with its lines numbered as in the whole file. It may be empty or missing."""
    earlier = sum(map(count_lines, _byte_range(path, 0, offset)))
    return Log(str(path), _byte_range(path, offset, sys.maxsize), earlier + 1)


def _byte_range(path: Path, start: int, end: int) -> Iterator[bytes]:
    if _has_content(path):
        with path.open("rb") as file:
            file.seek(start)
            while chunk := file.read(min(_CHUNK_BYTES, end - file.tell())):
                yield chunk


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _read_file(path: Path, on_read: Callable[[int], object]) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from _read_stream(file, str(path), on_read)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


class _Counted(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: bytes, on_read: Callable[[int], object]) -> None:
        self._file, self._start, self._on_read = file, start, on_read
        self.count = 0

    def read(self, size: int = -1) -> bytes:
        start, self._start = self._start[:size], self._start[size:]
        data = start + self._file.read(size - len(start)) if start else self._file.read(size)
        self.count += len(data)
        self._on_read(len(data))
        return data


def _read_stream(file: BinaryIO, name: str, on_read: Callable[[int], object]) -> Iterator[bytes]:
    start = file.read(8)
    for mark, archive in _OTHER_ARCHIVES.items():
        if start.startswith(mark):
            raise UserError(f"{name} is a binary file, compressed with {archive}. Unpack it first; only gzip is read.")
    counted = _Counted(file, start, on_read)
    yield from _as_utf8(_gunzip(counted, name) if start.startswith(b"\x1f\x8b") else _chunks(counted), name)


def _chunks(file: _Counted) -> Iterator[bytes]:
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def _gunzip(file: _Counted, name: str) -> Iterator[bytes]:
    """A job that is killed leaves its gzip file without an end. What it holds is still the log."""
    unpacked, pending, size = gzip.GzipFile(fileobj=file), bytearray(), 0
    try:
        while data := unpacked.read1(_CHUNK_BYTES):
            pending += data
            size += len(data)
            check_unpacking(name, file.count, size)
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    except EOFError:
        pass
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {name}: its gzip data is damaged ({error}).") from None
    yield bytes(pending)


def _narrowed(sample: bytes) -> bytes:
    """Without a few stray NULs, or those of the UTF-16 lines that PowerShell's >> appends to any file."""
    return sample.replace(b"\0", b"") if sample.count(0) < 8 or b"\r\0\n\0" in sample else sample


def _as_utf8(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    # A crash on a network file system, or truncation under a writer, leaves runs of NUL in a log.
    first = next((chunk for chunk in chunks if chunk.strip(b"\0")), b"")
    sample = first[:SAMPLE_BYTES].replace(b"\0" * 8, b"")
    encoding = detect_encoding(sample)
    if len(sample) < SAMPLE_BYTES and not sample.decode(encoding or "utf-8", "replace").strip("\0 \t\r\n"):
        raise _NoLog(f"{name} is empty.")
    if is_binary(_narrowed(sample) if encoding in (None, "utf-8", "cp932") else sample, encoding):
        raise _NoLog(f"{name} is a binary file, not a log.")
    yield from map(ToUtf8(encoding).convert, itertools.chain([first], chunks))
