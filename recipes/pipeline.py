"""Plans that train: a project's pipeline, or the user's own command."""

import json
import os
from pathlib import Path

import msgspec

from ..core.plans import Plan, Step
from ..core.shell import command_line
from .project import Project

_LAUNCH = str(Path(__file__).with_name("stages") / "launch.py")
STAGE_TITLES = {
    "prepare": "Read the documents",
    "tokenizer": "Train a SentencePiece tokenizer",
    "tokenize": "Turn the text into tokens",
    "pretrain": "Pretrain the model with transformers",
    "generate": "Let the model write",
}


def plan_pipeline(project: Project, python: str) -> Plan:
    config = msgspec.to_builtins(project.config)
    settings = {
        "prepare": {**config["data"], "files": project.data_files},
        "tokenizer": config["tokenizer"],
        "tokenize": {},
        "pretrain": {**config["model"], **config["pretrain"]},
        "generate": config["generate"],
    }
    steps = []
    for name, title in STAGE_TITLES.items():
        # The settings travel in the command, so editing the config does not disturb a run.
        argv = [python, _LAUNCH, name, str(project.output), json.dumps(settings[name])]
        steps.append(Step(name=name, title=title, argv=argv, done_if=[*argv, "--is-done"]))
    return Plan(
        kind="pipeline",
        name=project.config_path.parent.name,
        title=f"Train the {project.config.preset} preset in {project.config_path.parent}",
        cwd=str(project.config_path.parent),
        steps=steps,
        python=python,
        writes=str(project.output),
        result=str(project.output / "generate" / "samples.txt"),
    )


def plan_command(argv: list[str], cwd: str, python: str | None = None) -> Plan:
    """`python`, if given, puts its environment first on the command's PATH."""
    title = command_line(argv)
    step = Step(name="command", title=title, argv=argv)
    return Plan(kind="command", name=os.path.basename(argv[0]), title=title, cwd=cwd, steps=[step], python=python)
