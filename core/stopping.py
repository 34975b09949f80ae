"""End a stage, gently at first, and leave none of its processes behind."""

import contextlib
import os
import time

import psutil

from .plans import Step
from .processes import end_group, is_alive
from .runs import Run, Stage

# Every process of a run inherits it, even a rank that its launcher has put in a session of its own.
RUN_VARIABLE = "TRAINWRIGHT_RUN"
AT_ONCE = "now"  # in the stop request
_FINISHING_SECONDS = 600.0
_SWEEP_SECONDS = 10.0
_CLOCK_SLACK_SECONDS = 5.0


class Ending:
    """Call `push` until the stage has gone: it sends SIGTERM, and SIGKILL once the step's time to stop is up."""

    def __init__(self, run: Run, step: Step, stage: Stage) -> None:
        self._run, self._step, self._pid = run, step, stage.pid
        self._ask_at = time.monotonic() + _FINISHING_SECONDS * _is_finishing(run, step, stage)
        self._kill_at: float | None = None

    def push(self) -> None:
        if not self._pid:
            return
        now = time.monotonic()
        if _is_hurried(self._run) or (self._kill_at is not None and now > self._kill_at):
            end_group(self._pid, force=True)
        elif self._kill_at is None and now >= self._ask_at:
            end_group(self._pid, force=False)
            self._kill_at = now + self._step.stop_seconds


def longest_stop(steps: list[Step]) -> float:
    """In seconds."""
    return _SWEEP_SECONDS + max(
        (one.stop_seconds + _FINISHING_SECONDS * bool(one.finishes_after) for one in steps), default=0
    )


def _is_hurried(run: Run) -> bool:
    try:
        return run.stop_request.read_bytes() == AT_ONCE.encode()
    except OSError:
        return False


def _is_finishing(run: Run, step: Step, stage: Stage) -> bool:
    if not step.finishes_after:
        return False
    with contextlib.suppress(OSError), run.log(step.name).open("rb") as log:
        log.seek(stage.log_offset)
        return any(step.finishes_after.encode() in line for line in log)
    return False


def sweep(run: Run) -> None:
    """Kill whatever the run's stages have left behind."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    while (left := _processes_of(run)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _processes_of(run: Run) -> list[psutil.Process]:
    found, folder = [], os.path.realpath(run.folder)
    since = run.status().started - _CLOCK_SLACK_SECONDS
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # What is older than the run is not its own, and is not looked into.
            is_younger = process.pid not in (1, os.getpid()) and process.create_time() >= since
            if is_younger and process.environ().get(RUN_VARIABLE) == folder:
                found.append(process)
    return found


def ending_lock(run: Run) -> contextlib.AbstractContextManager[object]:
    """Held while orphans are ended, since a second SIGTERM could cut a script's last checkpoint short."""
    from filelock import FileLock

    return FileLock(run.folder / ".ending")


def end_orphans(run: Run) -> None:
    """Stop what a lost run has left on this host. The caller holds `ending_lock`."""
    status = run.status()
    if status.state != "lost" or not status.is_local:
        return
    steps = {step.name: step for step in run.plan().steps}
    for stage in status.orphans:
        ending = Ending(run, steps[stage.name], stage)
        deadline = time.monotonic() + longest_stop([steps[stage.name]])
        while is_alive(stage.pid, stage.pid_started) and time.monotonic() < deadline:
            ending.push()
            time.sleep(0.1)
    sweep(run)
