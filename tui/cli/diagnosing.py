"""`doctor` and `explain`."""

import os

import click

from ...checks.findings import Finding, has_error
from ...checks.stacks import STACKS
from ...core.errors import UserError
from .output import FINE, FOUND_ERROR, console, json_option, print_findings, print_json, python_option

stack_option = click.option(
    "--for", "stack", type=click.Choice(list(STACKS)), help="What you train with. Default: what is installed."
)


@click.command()
@python_option
@stack_option
@click.option("--quick", is_flag=True, help="Import nothing of the target's.")
@click.option("--timeout", type=click.FloatRange(0, 86400, min_open=True), metavar="SECONDS", help="For each probe.")
@click.option("--save", metavar="FILE", help="Save the facts, to be judged elsewhere.")
@click.option("--from", "saved", metavar="FILE", help="Judge saved facts in place of this machine.")
@json_option
def doctor(
    python: str | None,
    stack: str | None,
    quick: bool,
    timeout: float | None,
    save: str | None,
    saved: str | None,
    as_json: bool,
) -> int:
    """Examine this machine and one of its Pythons.

    Example: trainwright doctor --python .venv --for deepspeed
    """
    from ...checks.doctor import diagnose
    from ...core.facts import load_facts, save_facts
    from ...core.gather import DEFAULT_TIMEOUT, gather_facts
    from ...core.pythons import find_python
    from ...core.storage import absolute, require_writable

    if saved and (save or python or quick):
        raise UserError(
            "--from judges facts that were gathered already, so it goes without --save, --python and --quick."
        )
    if save:
        require_writable(absolute(save).parent, "the saved facts")
    if saved:
        facts = load_facts(absolute(saved))
    else:
        target = find_python(python)
        with console(stderr=True).status("Examining…"):
            facts = gather_facts(target, quick=quick, timeout=timeout or DEFAULT_TIMEOUT)
    if save:
        save_facts(facts, absolute(save))
    return _report(diagnose(facts, stack), as_json)


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="LOG|FOLDER|RUN|-")
@click.option("--here", is_flag=True, help="The log is from this machine: add what the doctor finds wrong with it.")
@python_option
@json_option
def explain(sources: tuple[str, ...], here: bool, python: str | None, as_json: bool) -> int:
    """Find the first cause in a failure log.

    Example: trainwright explain slurm-1234.out
    """
    from ...checks.explain import explain_logs
    from ...checks.findings import worst_first
    from ...core.logs import Log, open_logs
    from ...core.pythons import find_python
    from ...core.runs import run_named
    from ...core.shell import users_shell
    from ..reports import run_findings

    target = find_python(python) if here or python else "python"
    findings: list[Finding] = []
    logs: list[Log] = []
    for source in sources:
        if not os.path.isfile(source) and (run := run_named(source)):
            findings += run_findings(run, run.status())
        else:
            logs += open_logs(source)
    findings += explain_logs(logs, python=target, shell=users_shell())
    if here:
        from ...checks.doctor import diagnose
        from ...core.gather import gather_facts

        findings += [one for one in diagnose(gather_facts(target)) if one.severity in ("error", "warning")]
    return _report(worst_first(findings), as_json, all_clear="No error found in the log")


def _report(findings: list[Finding], as_json: bool, all_clear: str = "No problems found") -> int:
    if as_json:
        print_json({"findings": findings})
    else:
        from ..render import findings_summary

        print_findings(findings)
        print(f"{findings_summary(findings) or all_clear}.")
    return FOUND_ERROR if has_error(findings) else FINE


COMMANDS = (doctor, explain)
