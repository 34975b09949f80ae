"""Examples that are read from files of token ids."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy
import torch

from .task import IGNORED, Batch, next_token_loss, padded


class _NextToken:
    def loss(self, model: Any, tensors: dict[str, Any]) -> Any:
        return next_token_loss(model, tensors["inputs"], tensors["labels"])


class Sequences(_NextToken):
    """The corpus as one row of tokens, cut into equal lengths."""

    def __init__(self, path: Path, kind: str, context: int) -> None:
        self._path, self._kind, self._context = path, numpy.dtype(kind), context
        self._count = (path.stat().st_size // self._kind.itemsize - 1) // context

    def __len__(self) -> int:
        return int(self._count)

    def batch(self, indices: list[int]) -> Batch:
        rows = [_read(self._path, self._kind, index * self._context, self._context + 1) for index in indices]
        ids = torch.from_numpy(numpy.stack(rows).astype(numpy.int64))
        tokens = len(indices) * self._context
        return Batch({"inputs": ids[:, :-1].contiguous(), "labels": ids[:, 1:]}, tokens, tokens)


class Conversations(_NextToken):
    """A token that gives no loss is stored as its complement, which is negative."""

    def __init__(self, ids: Path, starts: Path) -> None:
        self._ids, self._starts = ids, numpy.fromfile(starts, numpy.int64).tolist()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def batch(self, indices: list[int]) -> Batch:
        spans = ((self._starts[index], self._starts[index + 1] - self._starts[index]) for index in indices)
        rows = [_read(self._ids, numpy.dtype("int32"), *span).tolist() for span in spans]
        inputs = padded([[max(one, ~one) for one in row[:-1]] for row in rows], 0)
        labels = padded([[one if one >= 0 else IGNORED for one in row[1:]] for row in rows], IGNORED)
        return Batch({"inputs": inputs, "labels": labels}, sum(map(len, rows)), int((labels != IGNORED).sum()))


def _read(path: Path, kind: Any, start: int, count: int) -> Any:
    # Not a memory map, whose pages would count against a job's limit as the epoch goes on.
    with path.open("rb", buffering=0) as file:
        file.seek(start * kind.itemsize)
        return numpy.frombuffer(file.read(count * kind.itemsize), kind)
