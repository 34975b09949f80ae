"""Look at a run or a log, again and again, reading only what is new."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from .errors import UserError
from .plans import Plan
from .progress import Progress, ProgressTracker
from .runs import Run, Status, current_run, find_run, run_named
from .storage import absolute
from .tail import Tail
from .text import last_drawn

_LOG_BACKLOG = 2 << 20
_METRICS_BACKLOG = 16 << 20
_MOST_NEW_LINES = 1000
_RESULT_CHARACTERS = 4000


class Snapshot(Struct, kw_only=True, frozen=True):
    progress: Progress
    losses: list[tuple[int, float]]
    new_lines: list[str]
    unfinished_line: str = ""
    plan: Plan | None = None  # None, like the rest, for a bare log
    status: Status | None = None
    result: str = ""


class _Source:
    """One stage's output, or someone else's log."""

    def __init__(self, log: Path, metrics: Path | None = None) -> None:
        self.tracker = ProgressTracker()
        self.log = Tail(log, backlog=_LOG_BACKLOG)
        self._metrics = Tail(metrics, backlog=_METRICS_BACKLOG) if metrics else None

    def read(self) -> list[str]:
        for line in self._metrics.read_lines() if self._metrics else []:
            self.tracker.read_metric(line)
        lines = self.log.read_lines()
        # Of the unfinished line, only a bar's redraws: a number may still be missing digits.
        bar = self.log.unfinished if self.log.unfinished.rstrip().endswith("]") else ""
        for line in [*lines, bar]:
            self.tracker.read_log_line(line)
        return [last_drawn(line) for line in lines[-_MOST_NEW_LINES:]]


class Watcher:
    def __init__(self, target: Run | Path) -> None:
        self.target = target
        self._plan = target.plan() if isinstance(target, Run) else None
        self._sources = {} if isinstance(target, Run) else {"": _Source(target)}
        self._finished: dict[str, float | None] = {}

    def poll(self) -> Snapshot:
        status = None
        lines: list[str] = []
        if isinstance(self.target, Run):
            status = self.target.status()
            lines = self._read_stages(self.target, status)
        else:
            lines = self._sources[""].read()
        sources = list(self._sources.values())
        training = [source.tracker for source in sources if source.tracker.losses]
        tracker = training[-1] if training else sources[-1].tracker if sources else ProgressTracker()
        progress = replace(tracker.progress)
        if status and not status.is_live and status.state != "succeeded":
            progress.eta_seconds = None
        return Snapshot(
            progress=progress,
            losses=list(tracker.losses),
            new_lines=lines[-_MOST_NEW_LINES:],
            unfinished_line=last_drawn(sources[-1].log.unfinished) if sources else "",
            plan=self._plan,
            status=status,
            result=read_result(self._plan) if self._plan and status and status.state == "succeeded" else "",
        )

    def _read_stages(self, run: Run, status: Status) -> list[str]:
        lines = []
        for stage in status.stages:
            if stage.started is None or (stage.ended and self._finished.get(stage.name) == stage.ended):
                continue
            if stage.name not in self._sources:
                self._sources[stage.name] = _Source(run.log(stage.name), run.metrics(stage.name))
                lines.append(f"── {stage.name} ──")
            lines += self._sources[stage.name].read()
            self._finished[stage.name] = stage.ended
        return lines


def read_result(plan: Plan) -> str:
    try:
        with open(plan.result or "", encoding="utf-8", errors="replace") as file:
            return file.read(_RESULT_CHARACTERS).strip()
    except OSError:
        return ""


def find_target(name: str | None) -> Run | Path | None:
    """What `watch NAME` means: a run or a log. With no name, the current run if there is one."""
    if not name:
        return current_run()
    path = absolute(name)
    if path.is_file():
        return path
    if run_named(name) is None and (path.is_dir() or path.suffix or path.parent != Path.cwd()):
        raise UserError(f"{name} is neither a log file nor a run.")
    return find_run(name)
