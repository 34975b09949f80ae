"""End a stage, gently at first, and leave none of its processes behind."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

import psutil

from .plans import Step
from .portable.stop_requests import AT_ONCE, RUN_VARIABLE, stop_request, tell_listeners
from .processes import end_group, is_alive
from .runs import Run, Stage, Status

_FINISHING_SECONDS = 600.0
_SWEEP_SECONDS = 10.0
_CLOCK_SLACK_SECONDS = 5.0


class Ending:
    """Call `push` until the stage has gone: it sends SIGTERM, and SIGKILL once the step's time to stop is up."""

    def __init__(self, run: Run, step: Step, stage: Stage) -> None:
        self._run, self._step, self._stage = run, step, stage
        self._ask_at = time.monotonic() + _FINISHING_SECONDS * _is_finishing(run, step, stage)
        self._kill_at: float | None = None

    def push(self) -> None:
        now = time.monotonic()
        if stop_request(self._run.folder) == AT_ONCE or (self._kill_at is not None and now > self._kill_at):
            self._signal(force=True)
        elif self._kill_at is None and now >= self._ask_at:
            if not (sys.platform == "win32" and tell_listeners(self._run.folder)):
                self._signal(force=False)
            self._kill_at = now + self._step.stop_seconds

    def _signal(self, *, force: bool) -> None:
        if self._stage.pid:
            end_group(self._stage.pid, force=force, started=self._stage.pid_started)


def longest_stop(steps: list[Step]) -> float:
    """In seconds."""
    return _SWEEP_SECONDS + max(
        (one.stop_seconds + _FINISHING_SECONDS * bool(one.finishes_after) for one in steps), default=0
    )


def _is_finishing(run: Run, step: Step, stage: Stage) -> bool:
    if not step.finishes_after:
        return False
    with contextlib.suppress(OSError), run.log(step.name).open("rb") as log:
        log.seek(stage.log_offset)
        return any(step.finishes_after.encode() in line for line in log)
    return False


def sweep(run: Run, status: Status) -> None:
    """Kill whatever the run's stages have left behind."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    while (left := _processes_of(run, status.started - _CLOCK_SLACK_SECONDS)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _processes_of(run: Run, since: float) -> list[psutil.Process]:
    found, folder = [], os.path.realpath(run.folder)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # What is older than the run is not its own, and is not looked into.
            is_younger = process.pid not in (1, os.getpid()) and process.create_time() >= since
            if is_younger and process.environ().get(RUN_VARIABLE) == folder:
                found.append(process)
    return found


@contextlib.contextmanager
def ending_lock(run: Run) -> Iterator[None]:
    """Held while orphans are ended, since a second SIGTERM could cut a script's last checkpoint short."""
    from filelock import FileLock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # a read-only folder's orphans must be ended too
            held.enter_context(FileLock(run.folder / ".ending"))
        yield


def end_orphans(run: Run) -> None:
    """Stop what a lost run has left on this host. The caller holds `ending_lock`."""
    status = run.status()
    if status.state != "lost" or not status.is_local:
        return
    for stage in status.orphans:
        step = run.step(stage.name)
        ending, deadline = Ending(run, step, stage), time.monotonic() + longest_stop([step])
        while is_alive(stage.pid, stage.pid_started) and time.monotonic() < deadline:
            ending.push()
            time.sleep(0.1)
    sweep(run, status)
