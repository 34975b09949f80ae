"""Follow a file that is being written."""

import codecs
import os
from pathlib import Path

from .encoding import SAMPLE_BYTES, detect_encoding

_LONGEST_LINE = 1 << 16


class Tail:
    """Survives a file that does not exist yet, is cut short or is replaced.

    Where more than `backlog` bytes are unread, it jumps to the last `backlog`.
    """

    def __init__(self, path: Path, *, backlog: int) -> None:
        self.path = path
        self.unfinished = ""  # the last line so far, often a progress bar
        self._backlog = backlog
        self._position = 0
        self._inode: int | None = None
        self._decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read_lines(self) -> list[str]:
        """The lines completed since the last call."""
        try:
            with self.path.open("rb") as file:
                info = os.fstat(file.fileno())
                if info.st_ino != self._inode or info.st_size < self._position or not self._position:
                    self._start_over(info.st_ino, file.read(SAMPLE_BYTES))
                start = max(self._position, (info.st_size - self._backlog) // 4 * 4)
                file.seek(start)
                data = file.read(self._backlog + 4)
        except OSError:
            return []
        text = self._decoder.decode(data)
        text = text.partition("\n")[2] if start > self._position else self.unfinished + text
        self._position = start + len(data)
        *lines, rest = text.split("\n")
        self.unfinished = rest[-_LONGEST_LINE:]
        return [line[-_LONGEST_LINE:] for line in lines]

    def _start_over(self, inode: int, head: bytes) -> None:
        self._inode, self._position, self.unfinished = inode, 0, ""
        encoding = detect_encoding(head) or "utf-8"
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        if encoding in ("utf-16", "utf-32"):
            self._position = 2 if encoding == "utf-16" else 4
            self._decoder.decode(head[: self._position])  # the byte order, which a jump would miss
