"""Tell how a text file was saved. Stage scripts use this too, so it keeps to Python 3.8's standard library."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from pathlib import Path
from typing import BinaryIO, cast

from .errors import UserError

SAMPLE_BYTES = 1 << 20
LARGEST_SETTINGS_BYTES = 1 << 20
# Past this size, a file may unpack to only so many times its own. Logs that repeat one line reach about 300.
UNPACKED_FREELY_BYTES, MOST_UNPACKING_RATIO = 256 << 20, 500
# What reading a damaged gzip file raises.
READ_ERRORS = (OSError, EOFError, zlib.error)

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_KANA = re.compile("[\u3041-\u30ff]")
_NARROW_LINE_END = re.compile(rb"\r\n(?<=[ -~]{4}\r\n)")


def open_bytes(path: str) -> BinaryIO:
    """Open a file, looking through gzip whatever its name."""
    with open(path, "rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if compressed else open(path, "rb")


def check_unpacking(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(UNPACKED_FREELY_BYTES, MOST_UNPACKING_RATIO * packed):
        raise UserError(
            f"{name} unpacks to over {UNPACKED_FREELY_BYTES >> 20} MiB and {MOST_UNPACKING_RATIO} times its size, "
            "which is the limit. If that is as it should be, unpack it first."
        )


def read_settings_text(path: str | Path) -> str:
    """A file that is read whole, such as a config, with plain line ends. Raises OSError, and ValueError."""
    with open(path, "rb") as file:
        content = file.read(LARGEST_SETTINGS_BYTES + 1)
    if len(content) > LARGEST_SETTINGS_BYTES:
        raise ValueError(f"it is over the limit of {LARGEST_SETTINGS_BYTES >> 20} MiB")
    try:
        text = content.decode(detect_encoding(content) or "utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is in no encoding that trainwright can tell. Save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def detect_encoding(sample: bytes) -> str | None:
    """The encoding of a file that starts with `sample`, or None where the bytes do not show it."""
    for mark, name in _BYTE_ORDER_MARKS:
        if sample.startswith(mark):
            return name
    if b"\0" in sample and not _has_stray_nuls(sample) and (unmarked := _unmarked_utf16(sample)):
        return unmarked
    if b"\x1b$B" in sample and sample.isascii():
        return "iso2022_jp"
    return _bytewise_encoding(sample)


def is_unicode(sample: bytes, encoding: str | None) -> bool:
    """Whether the bytes prove a detected `encoding`, so that it holds against one named for other files."""
    if encoding == "utf-8":
        text = _decode(sample, encoding)
        return not text.isascii() and "\ufffd" not in text
    return encoding in dict(_BYTE_ORDER_MARKS).values()


def end_of_utf16(data: bytes) -> int | None:
    """Where another program began to append narrow text to what PowerShell wrote, if one did."""
    found = _NARROW_LINE_END.search(data)
    if not found:
        return None
    last_wide = data.rfind(b"\n\0", 0, found.start())
    return last_wide + 2 if last_wide >= 0 else 0


class ToUtf8:
    """Converts a log piece by piece. What is UTF-8 already, or of no known encoding, passes as it is."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding and encoding != "utf-8" else None

    def convert(self, piece: bytes) -> bytes:
        if not self._decoder:
            return piece
        end = end_of_utf16(piece) if self._encoding == "utf-16" else None
        converted = self._decoder.decode(piece[:end]).encode(errors="replace")
        if end is None:
            return converted
        self._decoder = None
        return converted + piece[end:]


def _bytewise_encoding(sample: bytes) -> str | None:
    text = _decode(sample, "utf-8")
    damaged = text.count("\ufffd")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    # Text in a legacy encoding almost never forms valid UTF-8 sequences; damaged UTF-8 mostly does.
    if damaged * 4 <= beyond_ascii:
        return "utf-8"
    for name in ("cp932", "euc_jp"):
        text = _decode(sample, name)
        if len(_KANA.findall(text)) > 20 * text.count("\ufffd"):
            return name
    return None


def is_binary(sample: bytes, encoding: str | None) -> bool:
    text = _decode(sample, encoding or "latin-1")
    return len(_NOT_TEXT.findall(text)) * 50 > len(text)


def _decode(sample: bytes, encoding: str) -> str:
    # Incremental, since the sample may end in the middle of a character.
    return codecs.getincrementaldecoder(encoding)("replace").decode(sample)


def _has_stray_nuls(sample: bytes) -> bool:
    """A C string's NUL before a line end looks like UTF-16, but the rest is then good text without it."""
    rest = sample.replace(b"\0", b"")
    encoding = _bytewise_encoding(rest) if len(rest) * 4 > len(sample) * 3 else None
    return encoding is not None and not is_binary(rest, encoding)


def _unmarked_utf16(sample: bytes) -> str | None:
    """ASCII characters in UTF-16, line ends among them, put their NUL bytes on one side."""
    if end_of_utf16(sample) is not None:
        return None  # only a part is, and dropping the NULs keeps the ASCII of both
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    for name, expected, other in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if expected > 1.5 * other:
            text = _decode(sample, name)
            if "\n" in text and "\ufffd" not in text and not _NOT_TEXT.search(text):
                return name
    return None
