"""A stage's stamp, stage.json, says what it was made from, and whether it finished."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...core.errors import UserError
from .job import read_json, write_json
from .kinds import essence, kind_of
from .sources import HUB_PREFIX, expand

STAMP_VERSION = 1
STAMP = "stage.json"


def read_stamp(folder: Path) -> dict[str, Any]:
    return read_json(folder / STAMP)


def write_stamp(folder: Path, stamp: dict[str, Any]) -> None:
    write_json(folder / STAMP, {"version": STAMP_VERSION, **stamp})


def upstream(name: str, settings: dict[str, Any]) -> list[str]:
    return list(settings.get("after", kind_of(name, settings).after))


def inputs_of(name: str, settings: dict[str, Any], output: Path) -> dict[str, Any]:
    paths = [*expand(settings.get("files", []), str(output)), *settings.get("inputs", [])]
    return {
        "settings": _portable(essence(kind_of(name, settings), settings), output.parent),
        "files": [_identify(file, output.parent) for path in paths for file in _files_under(path)],
        "stages": [read_stamp(output / stage).get("id") for stage in upstream(name, settings)],
    }


def is_unchanged(name: str, settings: dict[str, Any], output: Path, folder: Path | None = None) -> bool:
    """`folder` is an earlier output to ask about, in place of the stage's own."""
    stamp = read_stamp(folder or output / name)
    stored = stamp.get("inputs")
    # `afresh` is a mark of one run's, so that resuming that run does not start afresh once more.
    if not isinstance(stored, dict) or settings.get("afresh") not in (None, stamp.get("begun_afresh")):
        return False
    stored["settings"] = essence(kind_of(name, settings), stored.get("settings", {}))
    try:
        return stored == inputs_of(name, settings, output)
    except UserError:  # the stage itself will say what is missing
        return False


def is_done(name: str, settings: dict[str, Any], output: Path) -> bool:
    stamp = read_stamp(output / name)
    is_whole = stamp.get("finished") and all((output / name / made).exists() for made in stamp.get("made", []))
    return bool(is_whole) and is_unchanged(name, settings, output)


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    files = (file for file in Path(path).rglob("*") if file.is_file())
    # Git, Python and datasets keep files there that change with no change to the content.
    is_cache = (".", "__pycache__", "cache-")
    return sorted(str(one) for one in files if not any(p.startswith(is_cache) for p in one.relative_to(path).parts))


def _portable(value: Any, project: Path) -> Any:
    """Paths inside the project are made relative, so that moving its folder redoes nothing."""
    if isinstance(value, dict):
        return {key: _portable(item, project) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item, project) for item in value]
    is_inside = isinstance(value, str) and value.startswith(str(project) + os.sep)
    return os.path.relpath(value, project) if is_inside else value


def _identify(path: str, project: Path) -> list[Any]:
    name = _portable(path, project)
    try:
        info = None if path.startswith(HUB_PREFIX) else os.stat(path)
    except OSError:
        info = None
    return [name, info.st_size, info.st_mtime_ns] if info else [name]
