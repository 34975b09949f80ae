"""Run Megatron-DeepSpeed's pretrain_gpt.py, whose command recipes/megatron.py has written."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from .job import STOPPED, Job, write_json
from .ranks import run_launcher

DEEPSPEED_CONFIG = "ds_config.json"
_LATEST = "latest_checkpointed_iteration.txt"


def run(job: Job) -> None:
    script = job.settings["script"]
    if job.settings["deepspeed"]:
        write_json(job.folder / DEEPSPEED_CONFIG, job.settings["deepspeed"])
    # Megatron asserts this where it splits tensors, and its examples all set it.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    stops: list[bool] = []

    def ask_to_stop(launcher: subprocess.Popen[bytes]) -> None:
        stops.append(True)
        if "--job" in job.command:
            return  # each node tells its own ranks
        for pid in list(ranks_under(launcher.pid, script)) or [launcher.pid]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)  # on which --exit-signal-handler saves

    run_launcher(job, job.command, ask_to_stop, cwd=os.path.dirname(script))
    # It exits with 0 after a stop or an --exit-interval too.
    if (saved := _saved_step(job.folder)) < job.settings["steps"]:
        print(f"Megatron's newest checkpoint is of step {saved:,}, of {job.settings['steps']:,}.")
        sys.exit(STOPPED if stops else 1)


def _saved_step(folder: Path) -> int:
    try:
        return int((folder / _LATEST).read_text())
    except (OSError, ValueError):
        return 0


def ranks_under(pid: int, script: str) -> Iterator[int]:
    """Not their data loaders, which look the same one level down."""
    with contextlib.suppress(OSError):
        if os.fsencode(script) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:3]:
            yield pid
            return
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from ranks_under(int(child), script)
