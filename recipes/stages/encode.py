"""Turn the documents into one long row of token ids, before any training starts."""

from __future__ import annotations

import itertools
from array import array
from pathlib import Path
from typing import Any

from .prepare import prepared_documents
from .train_tokenizer import load_tokenizer

TOKENS_FILE = "tokens.int32"
_BATCH = 1000


def run(settings: dict[str, Any], folder: Path, output: Path) -> None:
    tokenizer = load_tokenizer(output / "tokenizer")
    documents = prepared_documents(output)
    count = 0
    with (folder / TOKENS_FILE).open("wb") as file:
        while batch := list(itertools.islice(documents, _BATCH)):
            tokens = array("i", itertools.chain.from_iterable(tokenizer.encode(batch, add_bos=True, add_eos=True)))
            tokens.tofile(file)
            count += len(tokens)
    print(f"Wrote {count:,} tokens.")
