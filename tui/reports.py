"""Fetch what the checks need in order to explain a run."""

from ..checks.findings import Finding
from ..checks.run_outcome import explain_failed_stage, explain_lost_run
from ..core.logs import log_from
from ..core.runs import Run, Status
from ..core.shell import users_shell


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
