"""What all stages share: each has a folder, is skipped when its inputs are unchanged, and never overwrites."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from ...core.errors import UserError

STAMP_VERSION = 1
_STAMP = "stage.json"
# Each stage's module, and the stages whose outputs it reads.
_STAGES = {
    "prepare": ("prepare", ()),
    "tokenizer": ("train_tokenizer", ("prepare",)),
    "tokenize": ("encode", ("prepare", "tokenizer")),
    "pretrain": ("pretrain", ("tokenizer", "tokenize")),
    "generate": ("generate", ("prepare", "pretrain")),
}


def main(arguments: list[str]) -> int:
    name, output, settings = arguments[0], Path(arguments[1]), json.loads(arguments[2])
    module, upstream = _STAGES[name]
    folder = output / name
    inputs = {
        "settings": {key: value for key, value in settings.items() if key != "files"},
        "files": [_identify(path, output.parent) for path in settings.get("files", [])],
        "stages": [_read_stamp(output / stage).get("id") for stage in upstream],
    }
    stamp = _read_stamp(folder)
    unchanged = stamp.get("inputs") == inputs
    if "--is-done" in arguments[3:]:
        return 0 if unchanged and stamp.get("finished") else 1
    if not unchanged:
        _set_aside(folder)
        stamp = {"version": STAMP_VERSION, "id": uuid.uuid4().hex, "inputs": inputs, "finished": False}
        folder.mkdir(parents=True, exist_ok=True)
        _write_stamp(folder, stamp)
    try:
        importlib.import_module(f".{module}", __package__).run(settings, folder, output)
    except UserError as error:
        print(f"trainwright: error: {error}", file=sys.stderr)
        return 2
    _write_stamp(folder, {**stamp, "finished": True})
    return 0


def _identify(path: str, project: Path) -> list[Any]:
    """Relative inside the project, so that moving its folder redoes nothing."""
    name = os.path.relpath(path, project) if project in Path(path).parents else path
    try:
        info = os.stat(path)
    except OSError:
        return [name]
    return [name, info.st_size, info.st_mtime_ns]


def _set_aside(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        kept = folder.parent / "previous" / f"{folder.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        kept.parent.mkdir(exist_ok=True)
        folder.rename(kept)
        print(f"The inputs have changed. The earlier output is kept in {kept}")


def _read_stamp(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _STAMP).read_text(encoding="ascii")))
    except (OSError, ValueError, TypeError):
        return {}


def _write_stamp(folder: Path, stamp: dict[str, Any]) -> None:
    partial = folder / f".{_STAMP}"
    partial.write_text(json.dumps(stamp, indent=1), encoding="ascii")
    partial.replace(folder / _STAMP)
