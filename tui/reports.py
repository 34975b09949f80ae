"""Fetch what the checks need in order to explain a run."""

from ..checks.findings import Finding
from ..checks.report import RunAccount
from ..checks.run_outcome import explain_failed_stage, explain_lost_run
from ..core.logs import log_from
from ..core.runs import Run, Status
from ..core.shell import users_shell
from ..core.tail import Tail
from ..core.text import last_drawn

_LOG_END_BYTES, _LOG_END_LINES = 1 << 16, 40


def run_findings(run: Run, status: Status) -> list[Finding]:
    """Why the run did not finish. Empty for one that is going, has succeeded or was stopped."""
    if status.state == "lost":
        return [explain_lost_run(run.id, status.host, [stage.pid or 0 for stage in status.orphans], users_shell())]
    for stage in status.stages:
        if stage.state == "failed":
            # Errors from before a resume, or from a choice that had a fallback, are history.
            log = log_from(run.log(stage.name), stage.log_offset)
            return explain_failed_stage(run.plan(), stage.name, stage.exit_code, log, users_shell())
    return []


def run_account(run: Run) -> RunAccount:
    status = run.status()
    stages = [f"{stage.name}: {stage.state}, exit code {stage.exit_code}" for stage in status.stages]
    last = next((stage for stage in reversed(status.stages) if stage.started), None)
    tail = Tail(run.log(last.name if last else ""), backlog=_LOG_END_BYTES)
    log_end = "\n".join(map(last_drawn, [*tail.read_lines(), tail.unfinished][-_LOG_END_LINES:]))
    return RunAccount(
        "\n".join([f"{run.plan().title}: {status.state}", *stages]), run_findings(run, status), log_end.strip()
    )
