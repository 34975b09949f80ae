"""Gather the documents into one clean file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterable, Iterator

from .corpus import CorpusFile
from .sample_corpus import sample_documents

_DOCUMENTS = "documents.jsonl"


def run(settings: dict[str, Any], folder: Path, output: Path) -> None:
    files = [CorpusFile(path, settings["text_field"], settings["encoding"]) for path in settings["files"]]
    sources: list[Iterable[str]] = [*files] or [sample_documents()]
    room = settings["max_characters"]
    with (folder / _DOCUMENTS).open("w", encoding="utf-8", newline="\n") as prepared:
        for index, source in enumerate(sources):
            # Each file gets an equal share of the room left, so that a large one does not crowd out the rest.
            share = max(1, room // (len(sources) - index))
            documents = characters = 0
            cut = ""
            for text in source:
                taken = text[: share - characters]
                if taken:
                    prepared.write(json.dumps({"text": taken}, ensure_ascii=False) + "\n")
                    documents, characters = documents + 1, characters + len(taken)
                if taken != text:
                    cut = " The rest is left out: max_characters in the config is the limit."
                    break
            room -= characters
            name = files[index].path if files else "the built-in sample"
            if files and not documents:
                raise files[index].refusal()
            print(f"Read {documents:,} documents, {characters:,} characters, from {name}.{cut}")
            if files and files[index].bad_lines:
                print(f"Skipped {files[index].bad_lines:,} unusable lines. {files[index].first_problem}.")


def prepared_documents(output: Path) -> Iterator[str]:
    with (output / "prepare" / _DOCUMENTS).open(encoding="utf-8", newline="\n") as file:
        for line in file:
            yield json.loads(line)["text"]
