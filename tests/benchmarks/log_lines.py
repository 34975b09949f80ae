"""What training prints at a step."""

import math
import random


def megatron(step):
    loss = 2 + 8 / math.sqrt(1 + step / 100) + random.gauss(0, 0.03)
    return (
        f" iteration {step:8}/ 9000000 | consumed samples: {step * 256:12} | consumed tokens: {step << 19:12} | "
        f"elapsed time per iteration (ms): {random.gauss(1000, 9):.1f} | learning rate: {300 / (1e6 + step):.3E} | "
        f"global batch size:   256 | lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: {random.random():.3f} | "
        "number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def trainer(step):
    bar = f"\r {step % 100}%|████▌     | {step}/900000 [10:{step % 60:02}<59:00,  {random.uniform(3, 4):.2f}it/s]"
    figures = {"loss": random.uniform(2, 3), "grad_norm": random.random(), "learning_rate": 1e-4, "epoch": step / 1e5}
    return bar if step % 10 else f"{bar}\r{figures}\n"


def repeated_error(step):
    return f"[rank{step % 64}]: RuntimeError: CUDA error: an illegal memory access was encountered at step {step}\n"
