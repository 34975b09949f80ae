"""Turn the documents into token ids, on all cores, before any rank starts."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
from array import array
from collections import deque
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, Iterator, Tuple

from .job import Job, Ticker, usable_cpus, write_json
from .prepare import SPLIT_FILES, documents_between, prepared_file
from .token_files import SUMMARY, SUMMARY_VERSION, TYPE_CODES, id_type, write_index
from .vocabulary import describe_tokenizer, load_sentencepiece

_SHARE_BYTES = 1 << 20
_LONGEST_PIECE = 100_000  # characters: a tokenizer takes a few hundred bytes for each
_MOST_WORKERS_ON_WINDOWS = 61

_Encoded = Tuple[bytes, bytes]  # the ids, and each document's length


def run(job: Job) -> None:
    about = describe_tokenizer(job.output / "tokenizer")
    workers = min(job.settings["workers"] or usable_cpus(), _MOST_WORKERS_ON_WINDOWS if os.name == "nt" else 1024)
    tokens, documents, started = {}, {}, time.monotonic()
    for split in SPLIT_FILES:
        if prepared_file(job.output, split).exists():
            tokens[split], documents[split] = _write_split(job, split, about, workers)
    seconds = time.monotonic() - started
    summary = {"type": id_type(about["size"]), "tokens": tokens, "documents": documents}
    write_json(job.folder / SUMMARY, {"version": SUMMARY_VERSION, **summary})
    print(f"Wrote {tokens['train']:,} tokens, and {tokens.get('validation', 0):,} held out, in {seconds:,.1f} s.")


def _write_split(job: Job, split: str, about: dict[str, Any], workers: int) -> tuple[int, int]:
    source, kind = prepared_file(job.output, split), id_type(about["size"])
    starts, ticker = range(0, source.stat().st_size, _SHARE_BYTES), Ticker()
    encode = functools.partial(_encode_share, job.output / "tokenizer", about, source)
    with (job.folder / f"{split}.bin").open("wb") as ids, tempfile.TemporaryFile(dir=job.folder) as lengths:
        for done, (some_ids, some_lengths) in enumerate(_in_order(encode, starts, min(workers, len(starts))), 1):
            ids.write(some_ids)
            lengths.write(some_lengths)
            if ticker.is_due():
                print(f"Tokenized {done / len(starts):.0%} of {source.name}")
        documents = lengths.tell() // 4
        if job.settings["megatron"] and documents:
            write_index(job.folder / f"{split}.idx", lengths, documents, kind)
        return ids.tell() // array(TYPE_CODES[kind]).itemsize, documents


def _in_order(encode: Callable[[int], _Encoded], starts: range, workers: int) -> Iterator[_Encoded]:
    if workers <= 1:
        yield from map(encode, starts)
        return
    # Not the pool's own map, which would queue the whole corpus.
    waiting: deque[Future[_Encoded]] = deque()
    with ProcessPoolExecutor(workers) as pool:
        for start in starts:
            waiting.append(pool.submit(encode, start))
            if len(waiting) > 3 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _encode_share(folder: Path, about: dict[str, Any], source: Path, start: int) -> _Encoded:
    encode = _encoder(folder, about["kind"])
    opening, closing = ([] if about[name] is None else [about[name]] for name in ("bos_id", "eos_id"))
    ids, lengths = array(TYPE_CODES[id_type(about["size"])]), array("i")
    with source.open("rb") as file:
        for text in documents_between(file, start, start + _SHARE_BYTES):
            before = len(ids)
            ids.fromlist(opening)
            for piece in _pieces(text, about["kind"]) if len(text) > _LONGEST_PIECE else (text,):
                ids.fromlist(encode(piece))
            ids.fromlist(closing)
            lengths.append(len(ids) - before)
    return ids.tobytes(), lengths.tobytes()


@functools.lru_cache(maxsize=1)
def _encoder(folder: Path, kind: str) -> Callable[[str], list[int]]:
    if kind == "sentencepiece":
        return load_sentencepiece(folder).encode  # type: ignore[no-any-return]
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _pieces(text: str, kind: str) -> Iterator[str]:
    """Cut at a space where there is one, since no token spans that. SentencePiece puts the space back itself."""
    start = 0
    while start < len(text):
        end, gap = start + _LONGEST_PIECE, 0
        with contextlib.suppress(ValueError):
            if end < len(text):
                end, gap = text.rindex(" ", start + 1, end), int(kind == "sentencepiece")
        yield text[start:end]
        start = end + gap
