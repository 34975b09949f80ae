"""A Plan is data: the commands of a build or a pipeline, to be shown, stored and then run."""

from typing import Literal

from msgspec import Struct

from .shell import Shell, command_line, set_variable

PLAN_VERSION = 1


class Step(Struct, kw_only=True, frozen=True):
    name: str
    title: str
    argv: list[str]
    fallbacks: list[list[str]] = []  # tried in turn if `argv` fails
    done_if: list[str] = []  # a command that exits 0 when there is nothing to do
    env: dict[str, str] = {}  # added to the user's own variables, which are never stored


class Plan(Struct, kw_only=True, frozen=True):
    version: int = PLAN_VERSION
    kind: Literal["build", "pipeline", "command"]
    name: str
    title: str
    cwd: str
    steps: list[Step]
    notes: list[str] = []  # why these steps
    python: str | None = None  # the interpreter that it uses or makes
    writes: str | None = None  # a folder that only one run at a time may write
    result: str | None = None  # a text file to show when the run has succeeded


def step_commands(step: Step, shell: Shell = "sh") -> list[str]:
    """A step's command, then each of its fallbacks."""
    return [command_line(argv, shell) for argv in (step.argv, *step.fallbacks)]


def as_script(plan: Plan) -> str:
    """The plan as an sh script."""
    lines = ["#!/bin/sh", *_comments(plan.title, *plan.notes), "set -e", command_line(["cd", plan.cwd])]
    for step in plan.steps:
        lines += ["", *_comments(step.title), *(set_variable(name, value) for name, value in step.env.items())]
        done_test = [command_line(step.done_if)] if step.done_if else []
        lines.append(" ||\n    ".join([*done_test, *step_commands(step)]))
    return "\n".join(lines) + "\n"


def _comments(*texts: str) -> list[str]:
    return [f"# {line}" for text in texts for line in text.splitlines()]
