"""A run as it goes: its state, its stages, its log and how it ended."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from ...checks.findings import Finding
from ...core.control import resume_run, stop_run
from ...core.runs import Run, Status
from ...core.watching import Snapshot, Watcher
from ..background import Job
from ..render import duration, marked, plain, short_path, whole_finding
from ..reports import run_findings
from .dialogs import Confirm
from .log_pane import LogPane

_POLL_SECONDS = 0.3


class RunView(Vertical):
    """`middle` goes between the stages and the log. `on_snapshot` hears of each look at the run."""

    DEFAULT_CSS = """
    RunView .headline { height: 1; text-wrap: nowrap; text-overflow: ellipsis; }
    RunView .stages { height: auto; }
    RunView .bottom { height: 1fr; }
    RunView LogPane { height: 1fr; }
    RunView .outcome { display: none; height: 2fr; padding: 0 1; border: round $success; scrollbar-size-vertical: 1; }
    RunView.-ended .outcome { display: block; }
    RunView.-failed .outcome { border: round $error; }
    RunView.-log-only .outcome { display: none; }
    """

    def __init__(
        self, *middle: Widget, on_snapshot: Callable[[Snapshot], object], on_error: Callable[[str], object]
    ) -> None:
        super().__init__()
        self.target: Run | Path | None = None
        self.status: Status | None = None
        self.findings: list[Finding] = []
        self._middle = middle
        self._on_snapshot = on_snapshot
        self._watch_job, self._explain_job, self._control_job = (Job(self, on_error) for _ in range(3))

    def compose(self) -> ComposeResult:
        yield Static(classes="headline")
        yield Static(classes="stages")
        yield from self._middle
        with Container(classes="bottom"):
            with VerticalScroll(classes="outcome"):
                yield Static()
            yield LogPane()

    @property
    def is_live(self) -> bool:
        return bool(self.status and self.status.is_live)

    def follow(self, target: Run | Path | None) -> None:
        self.target, self.status = target, None
        self._clear_outcome()
        self.query_one(LogPane).reset()
        self.query_one(".stages", Static).update("")
        headline = "No runs yet. Press 4 to start one." if target is None else "Opening…"
        self.query_one(".headline", Static).update(headline)
        if target is None:
            self._watch_job.abandon()
        else:
            self._watch_job.stream(lambda: iter(Watcher(target).poll, None), self._show, _POLL_SECONDS)

    def ask_to_stop(self) -> None:
        if not isinstance(self.target, Run):
            return
        stop_it = partial(stop_run, self.target)

        def answered(confirmed: bool | None) -> None:
            if confirmed:
                self.notify("Stopping…", timeout=2)
                self._control_job.once(stop_it, lambda _: None)

        self.app.push_screen(Confirm("Stop this run? It can be resumed later.", "Stop it"), answered)

    def resume(self) -> None:
        if isinstance(run := self.target, Run):
            self._control_job.once(lambda: resume_run(run), lambda _: self.follow(run))

    def _show(self, snapshot: Snapshot) -> None:
        before, self.status = self.status, snapshot.status
        self.query_one(LogPane).extend(snapshot.new_lines, snapshot.unfinished_line)
        if isinstance(run := self.target, Run) and (status := snapshot.status):
            if status.is_live or status != before:
                self.query_one(".headline", Static).update(_headline(run, status), layout=False)
            if status != before:
                stages = [marked(stage.state, stage.name) for stage in status.stages]
                self.query_one(".stages", Static).update(Text("  ").join(stages))
            if before is None or before.state != status.state:
                self._clear_outcome()
                if not status.is_live:
                    self._explain_job.once(lambda: run_findings(run, status), lambda found: self._end(snapshot, found))
        elif before is None:
            self.query_one(".headline", Static).update(plain(short_path(str(self.target)), "bold"))
        self._on_snapshot(snapshot)

    def _clear_outcome(self) -> None:
        self._explain_job.abandon()
        self.findings = []
        self.remove_class("-ended", "-failed", "-log-only")

    def _end(self, snapshot: Snapshot, findings: list[Finding]) -> None:
        self.findings = findings
        content: RenderableType
        if findings:
            title, content = "Why it failed", Group(*map(whole_finding, findings))
        elif snapshot.result and snapshot.plan:
            title = "Your model wrote"
            content = Group(plain(snapshot.result), plain(f"Saved in {short_path(snapshot.plan.writes or '')}", "dim"))
        else:
            return
        outcome = self.query_one(".outcome")
        outcome.border_title = title
        outcome.query_one(Static).update(content)
        self.add_class("-ended").set_class(bool(findings), "-failed")
        self._on_snapshot(snapshot)


def _headline(run: Run, status: Status) -> Text:
    ended = time.time() if status.is_live else status.ended
    took = f" {'for' if status.is_live else 'after'} {duration(ended - status.started)}" if ended else ""
    return Text.assemble(marked(status.state, status.state.capitalize() + took, "bold"), plain(f"  {run.id}", "dim"))
