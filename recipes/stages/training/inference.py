"""Load a model to use it, in one process."""

from __future__ import annotations

from typing import Any

import torch

from .models import load_model
from .world import best_precision, choose_device


def ready_model(source: str, device_wish: str, kind: Any = None) -> Any:
    device = choose_device(device_wish)
    # Not fp16, in which a model that was trained in bf16 may overflow.
    dtype = torch.bfloat16 if best_precision(device) == "bf16" else torch.float32
    return load_model(source, kind, dtype).to(device).eval().requires_grad_(False)
