"""Say why a run did not finish."""

from collections.abc import Iterable

from ..core.facts import Facts
from ..core.logs import Log
from ..core.plans import Plan
from ..core.shell import Shell
from .commands import suggested
from .explain import UNRECOGNISED, explain_in_full
from .explain_here import join_with_facts
from .findings import Evidence, Finding, Fix, has_error, seen
from .logs.signatures import Signature


def explain_failed_stage(
    plan: Plan,
    stage: str,
    exit_code: int | None,
    log: Log,
    shell: Shell = "sh",
    *,
    facts: Facts | None = None,
    site: Iterable[Signature] = (),
) -> list[Finding]:
    explanation = explain_in_full([log], python=plan.python or "python", shell=shell, site=site, has_failed=True)
    findings = join_with_facts(explanation, facts, shell=shell) if facts else explanation.findings
    if has_error(findings):
        return findings
    silent = Finding(
        id=UNRECOGNISED,
        severity="error",
        title=f"{stage} ended with exit code {exit_code}",
        cause="Its log holds nothing that trainwright knows as an error.",
        evidence=[Evidence(source=log.source, text=f"exit code {exit_code}")],
        fixes=[Fix(summary="Read the end of the log.")],
    )
    return [silent, *findings]


def explain_lost_run(run_id: str, host: str, orphan_pids: list[int], shell: Shell = "sh") -> Finding:
    resume = Fix(
        summary="Go on from the stage that was cut off.",
        commands=[suggested(["trainwright", "resume", run_id], shell)],
    )
    stop = Fix(
        summary="Its stage is still ending. This waits for that.",
        commands=[suggested(["trainwright", "stop", run_id], shell)],
    )
    return Finding(
        id="run.lost",
        severity="error",
        title="The run's supervisor is gone",
        cause="It ended without recording a result: it was killed, the machine restarted, or the disk was full.",
        evidence=[seen(host, "no supervisor"), *(seen(host, f"process {pid} is alive") for pid in orphan_pids)],
        fixes=[stop, resume] if orphan_pids else [resume],
    )
