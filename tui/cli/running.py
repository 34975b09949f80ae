"""`run`, `runs`, `status`, `stop` and `resume`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...core.errors import UserError
from .output import FINE, console, json_option, print_json, python_option, tell

if TYPE_CHECKING:
    from ...core.runs import Run

_detach_option = click.option("--detach", is_flag=True, help="Return at once, leaving the run going.")
_run_argument = click.argument("name", metavar="[RUN]", required=False)


def open_wizard(
    *,
    python: str | None = None,
    step: str | None = None,
    watch: "Run | Path | None" = None,
    explain: tuple[str, ...] = (),
    here: bool = False,
) -> int:
    from ...core.pythons import find_python
    from ...core.runs import list_runs
    from ..app import Wizard
    from ..render import program

    app = Wizard(python=find_python(python) if python else None, step=step, watch=watch, explain=explain, here=here)
    app.run()
    for run, state in list_runs():
        if state.is_live:
            tell(f"Run {run.id} goes on. Come back to it with: {program()}")
    return app.return_code or FINE


@click.command()
@click.argument("words", nargs=-1, metavar="[CONFIG | -- COMMAND ...]")
@python_option
@_detach_option
@click.option("--dry-run", is_flag=True, help="Print the stages as a script, and start nothing.")
@json_option
@click.pass_obj
def run(
    command: list[str], words: tuple[str, ...], python: str | None, detach: bool, dry_run: bool, as_json: bool
) -> int:
    """Run a pipeline, or supervise a command of your own. Ctrl-C stops it; a closed terminal does not.

    Example: trainwright run my-model --python ~/.venvs/llm
    """
    from ...core.control import start_run
    from ...core.pythons import working_python
    from ...recipes.pipeline import plan_command, plan_pipeline
    from ...recipes.project import open_project
    from .following import follow, print_plan, report_status

    if len(words) - len(command) > (0 if command else 1):
        raise UserError("run takes one config, or a command after --, as in: trainwright run -- python train.py")
    if command:
        plan = plan_command(command, os.getcwd(), working_python(python) if python else None)
    else:
        plan = plan_pipeline(open_project(words[0] if words else None), working_python(python))
    if dry_run:
        return print_plan(plan, as_json)
    started = start_run(plan)
    return report_status(started, started.status(), as_json) if detach else follow(started, as_json)


@click.command()
@json_option
def runs(as_json: bool) -> int:
    """List the runs, newest first."""
    from ...core.runs import list_runs
    from ..render import run_line

    found = list_runs()
    if as_json:
        rows = [
            {"run": one.id, "state": its.state, "folder": str(one.folder), "started": its.started} for one, its in found
        ]
        print_json({"runs": rows})
        return FINE
    for one, its in found:
        console().print(run_line(one, its))
    if not found:
        tell("There are no runs yet.")
    return FINE


@click.command()
@_run_argument
@json_option
def status(name: str | None, as_json: bool) -> int:
    """Show a run's stages, and why it failed if it did. RUN defaults to the live or newest one."""
    from ...core.runs import find_run
    from .following import report_status

    found = find_run(name)
    return report_status(found, found.status(), as_json)


@click.command()
@click.argument("name", metavar="RUN")
@click.option("--now", is_flag=True, help="Kill it, without waiting for a checkpoint.")
@json_option
def stop(name: str, now: bool, as_json: bool) -> int:
    """Stop a run. Training ends its step and saves a checkpoint first."""
    from ...core.control import stop_run
    from ...core.runs import find_run
    from .following import report_status

    found = find_run(name)
    if not now and found.plan().kind == "pipeline" and found.status().is_live:
        tell("Stopping. Training saves a checkpoint first; --now does not wait for that.")
    return report_status(found, stop_run(found, at_once=now), as_json)


@click.command()
@click.argument("name", metavar="RUN")
@_detach_option
@json_option
def resume(name: str, detach: bool, as_json: bool) -> int:
    """Go on with a stopped, failed or lost run, from its newest whole checkpoint."""
    from ...core.control import resume_run
    from ...core.runs import find_run
    from .following import follow, report_status

    found = find_run(name)
    resume_run(found)
    return report_status(found, found.status(), as_json) if detach else follow(found, as_json)


COMMANDS = (run, runs, status, stop, resume)
