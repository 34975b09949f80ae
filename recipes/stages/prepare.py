"""Gather the documents into one clean file for training, and one that is held out."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO, Iterable, Iterator

from ...core.errors import UserError
from .cleaning import Seen, filter_for, fingerprint, normalize
from .corpus import CorpusFile
from .job import Job, Ticker, write_json
from .sample_corpus import sample_documents
from .sources import expand

SPLIT_FILES = {"train": "documents.jsonl", "validation": "validation.jsonl"}
REPORT = "report.json"
REPORT_VERSION = 1


class _Writer:
    def __init__(self, settings: dict[str, Any], files: dict[str, BinaryIO], seen: Seen | None) -> None:
        self.documents, self.characters = dict.fromkeys(files, 0), dict.fromkeys(files, 0)
        self.left_out: Counter[str] = Counter()
        self.digest = hashlib.sha256()
        self._settings, self._files, self._seen = settings, files, seen
        self._reason_to_drop = filter_for(settings)
        self._ticker = Ticker()

    def take(self, source: Iterable[str], room: int | None) -> tuple[int, int, bool]:
        """Returns the documents and characters kept, and whether `room` ran out."""
        documents = characters = 0
        for raw in source:
            if characters == room:
                return documents, characters, True
            text = normalize(raw, self._settings["normalize"])
            taken = text if room is None else text[: room - characters]
            if reason := self._reason_to_drop(text) or self._write(taken):
                self.left_out[reason] += 1
            else:
                documents, characters = documents + 1, characters + len(taken)
                if len(taken) < len(text):
                    return documents, characters, True
            if self._ticker.is_due():
                print(f"Kept {sum(self.documents.values()):,} documents so far")
        return documents, characters, False

    def _write(self, text: str) -> str | None:
        line = f'{{"text": {json.dumps(text, ensure_ascii=False)}}}\n'.encode()
        mark = fingerprint(line)
        if self._seen and not self._seen.is_new(mark):
            return "repeated"
        # By content, so that a document stays on its side as the corpus grows, and its copies go with it.
        is_held_out = self.documents["train"] and mark % 2**32 < self._settings["validation"] * 2**32
        split = "validation" if is_held_out else "train"
        self._files[split].write(line)
        self.digest.update(b"%s%d" % (split.encode(), mark))
        self.documents[split] += 1
        self.characters[split] += len(text)
        return None


def run(job: Job) -> str:
    settings = job.settings
    with contextlib.ExitStack() as stack:
        files: dict[str, BinaryIO] = {
            split: stack.enter_context((job.folder / name).open("wb")) for split, name in SPLIT_FILES.items()
        }
        seen = stack.enter_context(contextlib.closing(Seen(job.folder / ".seen"))) if settings["deduplicate"] else None
        writer = _Writer(settings, files, seen)
        sources = _read_sources(job, writer)
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in writer.left_out.most_common())
    if not writer.documents["train"]:
        raise UserError(f"The filters in [data] left no document: {left_out}.")
    if left_out:
        print(f"Left out: {left_out}.")
    print(f"{writer.documents['train']:,} documents are for training, and {writer.documents['validation']:,} held out.")
    report = {"documents": writer.documents, "characters": writer.characters, "left_out": writer.left_out}
    write_json(job.folder / REPORT, {"version": REPORT_VERSION, **report, "sources": sources}, readable=True)
    return writer.digest.hexdigest()


def _read_sources(job: Job, writer: _Writer) -> list[dict[str, Any]]:
    settings, reports = job.settings, []
    how = (settings["text_field"], settings["encoding"], settings["document"])
    files = [CorpusFile(path, *how) for path in expand(settings["files"], str(job.output))]
    sources: list[Iterable[str]] = [*files] or [sample_documents()]
    room = settings["max_characters"]
    for index, source in enumerate(sources):
        # Each file gets an equal share of the room left, so that a large one does not crowd out the rest.
        share = max(1, room // (len(sources) - index)) if settings["max_characters"] else None
        dropped_before = sum(writer.left_out.values())
        documents, characters, is_cut = writer.take(source, share)
        room -= characters
        file = files[index] if files else None
        if file and not documents and sum(writer.left_out.values()) == dropped_before:
            # An empty file among the many of a folder is no reason to stop.
            if file.bad_lines or file.path in settings["files"]:
                raise file.refusal()
            writer.left_out["empty files"] += 1
        name = file.path if file else "the built-in sample"
        cut = " The rest is left out: max_characters in the config is the limit." if is_cut else ""
        print(f"Read {documents:,} documents, {characters:,} characters, from {name}.{cut}")
        reports.append({"source": name, "documents": documents, "bad_records": file.bad_lines if file else 0})
        if file and file.bad_lines:
            print(f"Skipped {file.bad_lines:,} unusable records. {file.first_problem}.")
            reports[-1]["first_problem"] = file.first_problem
    return reports


def prepared_file(output: Path, split: str = "train") -> Path:
    return output / "prepare" / SPLIT_FILES[split]


def prepared_documents(output: Path, split: str = "train") -> Iterator[str]:
    if split == "train" or prepared_file(output, split).exists():
        with prepared_file(output, split).open("rb") as file:
            yield from (json.loads(line)["text"] for line in file if line.strip())


def documents_between(file: BinaryIO, start: int, end: int) -> list[str]:
    """Those whose lines begin in this range of bytes. Ranges that tile a file give each document once."""
    file.seek(max(0, start - 1))
    if start:
        file.readline()
    length = end - file.tell()
    content = file.read(length - 1) + file.readline() if length > 0 else b""
    return [json.loads(line)["text"] for line in content.split(b"\n") if line.strip()]
