"""Plans that train: a project's pipeline, or the user's own command."""

import hashlib
import json
import os
import sys
import uuid
from collections.abc import Sequence

from ..core.errors import UserError
from ..core.plans import STOP_GRACE_SECONDS, File, Plan, Step
from ..core.shell import command_line
from ..core.text import suggest
from .forecast.machine import Machine
from .project import Project
from .stage_settings import StageCall, stage_calls
from .stages.placeholders import LAUNCH
from .stages.stamps import read_stamp, upstream

STAGE_TITLES = {
    "prepare": "Read, clean and split the documents",
    "tokenizer": "Make the tokenizer",
    "tokenize": "Turn the text into tokens",
    "pretrain": "Pretrain the model",
    "sft": "Fine-tune it on instructions",
    "evaluate": "Measure it",
    "generate": "Let the model write",
}
_RESULTS = {"generate": "samples.txt", "evaluate": "eval_results.json"}
_ON_WINDOWS = sys.platform == "win32"
_SECONDS_TO_SAVE = 600.0  # to end a step and write a checkpoint
_LONGEST_SETTINGS = 1200  # longer ones go in a file, where they neither overflow a command line nor hide it


def plan_pipeline(
    project: Project, python: str, machine: Machine | None = None, only: Sequence[str] = (), afresh: bool = False
) -> Plan:
    """With `afresh`, the stages in `only`, or else all, set their outputs aside and begin again."""
    calls = chosen_calls(project, python, machine or Machine(), only, afresh)
    result = next((project.output / name / file for name, file in _RESULTS.items() if name in calls), None)
    return Plan(
        kind="pipeline",
        name=project.config_path.parent.name,
        title=f"Train the {project.config.preset} preset in {project.config_path.parent}",
        cwd=str(project.config_path.parent),
        steps=[_step(project, python, name, call) for name, call in calls.items()],
        python=python,
        writes=str(project.output),
        result=str(result) if result else None,
        for_windows=_ON_WINDOWS,
    )


def chosen_calls(
    project: Project, python: str, machine: Machine, only: Sequence[str] = (), afresh: bool = False
) -> dict[str, StageCall]:
    """The stages in `only` bring along those that they read and that have never finished."""
    calls = stage_calls(project, python, machine)
    for name in only:
        if name not in calls:
            hint = " It runs once sft.files names its data." if name == "sft" else suggest(name, calls)
            raise UserError(f"This pipeline has no stage called {name}.{hint}")
    wanted = set(only or calls)
    for name in reversed(calls):
        earlier = upstream(name, calls[name].settings) if name in wanted else []
        wanted.update(one for one in earlier if not read_stamp(project.output / one).get("finished"))
    for name in (only or calls) if afresh else ():
        calls[name].settings["afresh"] = uuid.uuid4().hex
    return {name: call for name, call in calls.items() if name in wanted}


def _step(project: Project, python: str, name: str, call: StageCall) -> Step:
    # The settings travel with the plan, so editing the config does not disturb a run.
    settings, files = json.dumps(call.settings), []
    if len(settings) > _LONGEST_SETTINGS:
        path = project.output / "settings" / f"{name}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}.json"
        settings, files = f"@{path}", [File(path=str(path), text=settings + "\n")]
    argv = [python, LAUNCH, name, str(project.output), settings]
    is_own = name in project.config.commands
    return Step(
        name=name,
        title=command_line(call.command) if is_own else STAGE_TITLES[name],
        argv=[*argv, "--", *call.command] if call.command else argv,
        done_if=[*argv, "--is-done"],
        files=files,
        stop_seconds=_SECONDS_TO_SAVE if is_own or "launch" in call.settings else STOP_GRACE_SECONDS,
    )


def plan_command(argv: list[str], cwd: str, python: str | None = None) -> Plan:
    """`python`, if given, puts its environment first on the command's PATH."""
    title = command_line(argv)
    step = Step(name="command", title=title, argv=argv)
    name = os.path.basename(argv[0])
    return Plan(kind="command", name=name, title=title, cwd=cwd, steps=[step], python=python, for_windows=_ON_WINDOWS)
