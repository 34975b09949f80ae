"""Turn the names of data in a config into the files, or data sets, that they stand for."""

from __future__ import annotations

import glob
import itertools
import os
import re
from typing import Iterable, Iterator

from ...core.errors import UserError

HUB_PREFIX = "hf:"
_MOST_FILES = 1_000_000
_DATA_NAME = re.compile(r"\.(txt|text|jsonl?|ndjson|csv|tsv|parquet)(\.(gz|xz|bz2))?$|(^|[\\/])wiki_\d+(\.bz2)?$", re.I)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b|stage\.json$", re.I)


def is_dataset(name: str) -> bool:
    """A Hugging Face data set: on the hub, or a folder that `save_to_disk` wrote."""
    saved = any(os.path.isfile(os.path.join(name, mark)) for mark in ("state.json", "dataset_dict.json"))
    return name.startswith(HUB_PREFIX) or saved


def expand(names: Iterable[str], leave_out: str = "") -> list[str]:
    """Folders and patterns give their files, in order and each once. `leave_out` is the pipeline's own output."""
    found: list[str] = []
    for name in names:
        if is_dataset(name) or not (os.path.isdir(name) or _is_pattern(name)):
            found.append(name)
            continue
        files = list(itertools.islice(_files_in(name) if os.path.isdir(name) else _matches(name), _MOST_FILES + 1))
        if len(files) > _MOST_FILES:
            raise UserError(f"{name} stands for over {_MOST_FILES:,} files, which is the limit. Join them into fewer.")
        if leave_out and not name.startswith(leave_out + os.sep):
            files = [file for file in files if not file.startswith(leave_out + os.sep)]
        if not files and os.path.isdir(name):
            raise UserError(f"The folder {name} holds no .txt, .jsonl, .json, .csv, .tsv or .parquet file.")
        if not files:
            raise UserError(f"No data file matches {name}.")
        found += sorted(files)
    return list(dict.fromkeys(found))


def _is_pattern(name: str) -> bool:
    return "*" in name and not os.path.exists(name)


def _matches(pattern: str) -> Iterator[str]:
    # Only stars are special: brackets are common in the names of folders.
    escaped = "*".join(glob.escape(part) for part in pattern.split("*"))
    return filter(os.path.isfile, glob.iglob(escaped, recursive=True))


def _files_in(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        wanted = (name for name in names if not name.startswith((".", "~$")) and not _ABOUT_THE_DATA.match(name))
        yield from (os.path.join(parent, name) for name in wanted if _DATA_NAME.search(name))
