"""The supervisor's companion. It sleeps on a pipe, and if the supervisor is killed it stops the stage."""

import sys
import time


def main(folder: str) -> None:
    sys.stdin.buffer.read()
    # Imported only now, to keep the sleeping process small.
    from pathlib import Path

    from .runs import Run
    from .stopping import end_orphans, ending_lock

    run = Run(Path(folder))
    for _ in range(50):  # a dying process closes its pipes a moment before it counts as gone
        if not run.status().is_live:
            break
        time.sleep(0.1)
    with ending_lock(run):
        end_orphans(run)
