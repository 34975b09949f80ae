"""`watch`."""

import click

from .output import FINE, at_terminal, console, json_option, print_json
from .running import open_wizard

_GPU_PATIENCE_SECONDS = 10


@click.command()
@click.argument("name", metavar="[RUN|LOG]", required=False)
@json_option
def watch(name: str | None, as_json: bool) -> int:
    """Open the monitor on a run or a log. With --json or without a terminal, print one snapshot.

    Example: trainwright watch train.log
    """
    from ...core.facts import present
    from ...core.observe.driver import probe_driver
    from ...core.progress import Progress
    from ...core.runs import Run
    from ...core.watching import Watcher, find_target
    from ..render import gpu_line, progress_text
    from .following import exit_code, report_status, status_fields

    target = find_target(name)
    if at_terminal() and not as_json:
        return open_wizard(step="monitor", watch=target)
    snapshot = Watcher(target).poll() if target else None
    progress = snapshot.progress if snapshot else Progress()
    state = snapshot.status if snapshot else None
    driver = present(probe_driver(_GPU_PATIENCE_SECONDS))
    gpus = driver.gpus if driver else []
    if as_json:
        fields = status_fields(target, state) if isinstance(target, Run) and state else {}
        print_json({**fields, "progress": progress, "gpus": gpus})
    else:
        if isinstance(target, Run) and state:
            report_status(target, state, as_json=False)
        console().print(progress_text(progress) or "No training progress yet.", *map(gpu_line, gpus), sep="\n")
    return exit_code(state) if state else FINE


COMMANDS = (watch,)
