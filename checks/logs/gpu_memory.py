"""Tell the kinds of CUDA out-of-memory error apart by the figures in the message."""

import re

from msgspec.structs import replace

from ...core.text import format_bytes
from ..findings import Finding, Fix

_SIZE = r"([\d.]+) (bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def _size(text: str, *patterns: str) -> float | None:
    for pattern in patterns:
        if found := re.search(pattern.replace("SIZE", _SIZE), text):
            return float(found[1]) * _UNITS[found[2]] if found[1].count(".") <= 1 and found[1] != "." else None
    return None


def refine_out_of_memory(finding: Finding) -> Finding:
    """The wording changed in torch 2.1, so each figure has two patterns. "capacty" is torch's spelling."""
    text = finding.evidence[0].text
    asked = _size(text, "Tried to allocate SIZE")
    total = _size(text, "SIZE total capacity", "total capaci?ty of SIZE")
    free = _size(text, "SIZE free", "of which SIZE is free")
    allocated = _size(text, "SIZE already allocated", "SIZE is allocated by PyTorch")
    reserved = _size(text, "SIZE reserved in total")
    unused = _size(text, "SIZE is reserved by PyTorch but unallocated")
    if asked is None or not total or free is None or allocated is None:
        return finding
    unused = unused if unused is not None else (reserved or allocated) - allocated
    own = _size(text, "this process has SIZE memory in use") or allocated + unused
    others = total - free - own
    # A CUDA context and NCCL take up to about 2 GiB that torch does not count.
    if others > max(0.25 * total, 2 * 2**30) and asked < free + others:
        return replace(
            finding,
            id="memory.gpu-shared",
            title="Another process holds much of this GPU's memory",
            cause=f"This run holds {format_bytes(own)} of {format_bytes(total)}, and "
            f"{format_bytes(others)} is used outside it.",
            fixes=[
                Fix(summary="Find the other process, and stop it if it is yours.", commands=["nvidia-smi"]),
                Fix(summary="Or pick a free GPU with CUDA_VISIBLE_DEVICES."),
            ],
        )
    if unused > max(asked, 0.15 * total):
        defragment = Fix(summary="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True for the run.")
        return replace(
            finding,
            id="memory.gpu-fragmented",
            title="GPU memory is fragmented",
            cause=f"torch holds {format_bytes(unused)} unused, yet no piece is large enough for {format_bytes(asked)}.",
            fixes=[defragment, *finding.fixes],
        )
    figures = (
        f"The run holds {format_bytes(allocated)} of {format_bytes(total)} and asked for {format_bytes(asked)} more."
    )
    return replace(finding, cause=f"{figures} The work is too large for this GPU.")
