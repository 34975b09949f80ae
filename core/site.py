"""The files that a site or a user has added: signatures, and a cluster's settings."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .encoding import detect_encoding
from .storage import absolute, parse_toml

VARIABLE = "TRAINWRIGHT_SIGNATURES"
_LIMIT_BYTES = 1 << 20


class SiteFile(NamedTuple):
    path: Path
    table: dict[str, Any]
    problem: str = ""  # why it could not be read


def settings_folders() -> list[Path]:
    """The machine's, then the user's."""
    if sys.platform == "win32":
        machine, user = os.environ.get("PROGRAMDATA", "C:/ProgramData"), os.environ.get("APPDATA", "~")
    else:
        machine, user = "/etc", os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return [absolute(folder) / "trainwright" for folder in (machine, user)]


def signature_folders() -> list[Path]:
    """Those of the variable follow. A later signature replaces one of the same id."""
    return [folder / "signatures" for folder in settings_folders()]


def site_files() -> list[SiteFile]:
    named = [absolute(entry) for entry in os.environ.get(VARIABLE, "").split(os.pathsep) if entry]
    return read_site_files([*filter(os.path.isdir, signature_folders()), *named])


def read_site_files(places: list[Path]) -> list[SiteFile]:
    paths = (
        path for one in places for path in (sorted(one.glob("*.[tT][oO][mM][lL]")) if os.path.isdir(one) else [one])
    )
    return [_read(path) for path in paths]


def _read(path: Path) -> SiteFile:
    try:
        with path.open("rb") as file:
            content = file.read(_LIMIT_BYTES + 1)
        if len(content) > _LIMIT_BYTES:
            return SiteFile(path, {}, f"it is over the limit of {_LIMIT_BYTES >> 20} MiB")
        return SiteFile(path, parse_toml(content.decode(detect_encoding(content) or "utf-8")))
    except OSError as error:
        return SiteFile(path, {}, error.strerror or str(error))
    except (ValueError, RecursionError) as error:
        return SiteFile(path, {}, str(error))
