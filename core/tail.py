"""Follow a file that is being written."""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

from .encoding import SAMPLE_BYTES, ToUtf8, check_unpacking, detect_encoding
from .errors import UserError
from .logs import decode_line

_LONGEST_LINE = 1 << 16
_PIECE_BYTES, _PACKED_PIECE_BYTES = 1 << 18, 1 << 15
_SEAM_BYTES = 64
_GZIP = 16 + zlib.MAX_WBITS


class Tail:
    """Survives a file that does not exist yet, is cut short or is replaced.

    Where more than `backlog` bytes are unread, it jumps to the last `backlog`. With None it misses nothing: each call
    reads a piece, and a line that a bar keeps redrawing comes in parts.
    """

    def __init__(self, path: Path, *, backlog: int | None) -> None:
        self.path = path
        self.position = self.size = 0
        self.modified: float | None = None  # None: there is no such file
        self.problem = ""  # why it cannot be read
        self.restarts = 0
        self._backlog = backlog
        self._inode: int | None = None
        self._seam = b""  # the last bytes read, by which a file that was cut and has grown again is told
        self._rest = b""
        self._to_utf8 = ToUtf8(None)
        self._unpacker: zlib._Decompress | None = None
        self._unpacked = 0

    @property
    def unfinished(self) -> str:
        """The last line so far, often a progress bar."""
        return decode_line(self._rest).rstrip("\ufffd") if self._rest else ""

    @property
    def is_behind(self) -> bool:
        return self.position < self.size

    def read_lines(self, span: range | None = None) -> list[str]:
        """The lines completed since the last call; or those within a `span` of bytes further on."""
        try:
            with self.path.open("rb") as file:
                data = self._rest + new if (new := self._read(file, span)) else b""
            self.problem = ""
        except UserError as error:
            self.size, self.problem = self.position, str(error)
            return []
        except OSError as error:
            self.size, self.modified = self.position, None
            self.problem = "" if isinstance(error, FileNotFoundError) else error.strerror or str(error)
            return []
        if not data:
            return []
        end = data.rfind(b"\n")
        if self._backlog is None:
            end = max(end, data.rfind(b"\r", 0, -1))
        self._rest = data[end + 1 :][-_LONGEST_LINE:]
        if end < 0:
            return []
        try:
            lines = data[:end].decode().split("\n")
        except UnicodeDecodeError:
            lines = list(map(decode_line, data[:end].split(b"\n")))
        return lines if self._backlog is None else [line[-_LONGEST_LINE:] for line in lines]

    def _read(self, file: BinaryIO, span: range | None) -> bytes:
        """What is new, as UTF-8."""
        info = os.fstat(file.fileno())
        self.size, self.modified = info.st_size, info.st_mtime
        file.seek(self.position - len(self._seam))
        if info.st_ino != self._inode or not self.position or file.read(len(self._seam)) != self._seam:
            self._start_over(info.st_ino, file)
        if not self.is_behind:
            return b""
        if self._unpacker:
            return b"" if span else self._read_packed(file)
        if span is None:
            span = range(self.size - self._backlog, self.size + 4) if self._backlog else range(_PIECE_BYTES)
        start = max(self.position, span.start // 4 * 4)
        has_jumped, self.position = start > self.position, start
        data = self._as_utf8(raw := self._take(file, len(span)))
        if not has_jumped or raw.startswith(b"\0" * 8):
            return data
        self._rest = b""
        return data.partition(b"\n" if b"\n" in data[:_LONGEST_LINE] else b"\r")[2]

    def _take(self, file: BinaryIO, count: int) -> bytes:
        file.seek(self.position)
        data = file.read(count)
        self.position += len(data)
        self._seam = data[-_SEAM_BYTES:] or self._seam
        self.size = self.size if data else self.position
        return data

    def _read_packed(self, file: BinaryIO) -> bytes:
        text = b""
        while self._unpacker and self.is_behind and (self._backlog or not text):
            check_unpacking("it", self.position, self._unpacked)
            packed, before = self._take(file, _PACKED_PIECE_BYTES), len(text)
            try:
                while packed:
                    text += self._unpacker.decompress(packed)
                    packed = self._unpacker.unused_data
                    if self._unpacker.eof:
                        self._unpacker = zlib.decompressobj(_GZIP)
            except zlib.error:  # what came before the damage is still the log
                self.position, self._seam = self.size, b""
            self._unpacked += len(text) - before
            if self._backlog and len(text) > 2 * self._backlog:
                self._rest, text = b"", text[-self._backlog :].partition(b"\n")[2]
        return self._as_utf8(text)

    def _as_utf8(self, data: bytes) -> bytes:
        # Cutting a file under a writer leaves a run of NUL where its text was.
        return self._to_utf8.convert(data).replace(b"\0", b"")

    def _start_over(self, inode: int, file: BinaryIO) -> None:
        self.restarts += self.position > 0
        self._inode, self.position, self._seam, self._rest = inode, 0, b"", b""
        self._unpacked = 0
        file.seek(0)
        head = file.read(SAMPLE_BYTES)
        self._unpacker = zlib.decompressobj(_GZIP) if head.startswith(b"\x1f\x8b") else None
        encoding = None if self._unpacker else detect_encoding(head.replace(b"\0" * 8, b""))
        self._to_utf8 = ToUtf8(encoding)
        if encoding in ("utf-16", "utf-32"):
            self.position = 2 if encoding == "utf-16" else 4
            self._seam = head[: self.position]
            self._to_utf8.convert(self._seam)  # the byte order, which a jump would miss
