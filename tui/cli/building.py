"""`build` and `init`."""

import re
import sys

import click

from ...core.errors import UserError
from ...core.shell import quote
from .diagnosing import stack_option
from .output import FINE, console, json_option, print_json, python_option, tell


@click.command()
@click.argument("recipe", required=False)
@python_option
@stack_option
@click.option("--venv", metavar="DIR", help="Make or complete the environment here. Default: see above.")
@click.option(
    "--cuda", metavar="VERSION|cpu", help="Choose torch for this CUDA version, not for this machine's driver."
)
@click.option("--dry-run", is_flag=True, help="Print the plan as a script, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@json_option
def build(
    recipe: str | None,
    python: str | None,
    stack: str | None,
    venv: str | None,
    cuda: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> int:
    """Show a recipe's plan, ask, and run it. With no recipe, list them.

    It installs into --python if that is a venv or conda environment. Otherwise it makes ~/.venvs/llm from it.

    Example: trainwright build training-env --venv .venv --for deepspeed
    """
    from ...core.control import start_run
    from ...core.shell import users_shell
    from ...core.storage import absolute
    from ...recipes.builds import RECIPES
    from ..planning import plan_build
    from ..render import plan_details
    from .following import follow, print_plan

    if recipe is None:
        if as_json:
            print_json({"recipes": [{"id": name, "summary": one.summary} for name, one in RECIPES.items()]})
        else:
            print("\n".join(f"{name:15}{one.summary}" for name, one in RECIPES.items()))
        return FINE
    if cuda and not re.fullmatch(r"cpu|\d+\.\d+", cuda):
        raise UserError(f"--cuda takes a version such as 12.6, or cpu, not {cuda}.")
    plan = plan_build(recipe, python, stack=stack, venv=absolute(venv) if venv else None, cuda=cuda)
    if dry_run:
        return print_plan(plan, as_json)
    if not plan.steps:
        tell(" ".join([f"Nothing to do: {plan.writes} has all that this recipe installs.", *plan.notes]))
        tell(f"Use it with: --python {quote(plan.python or '')}")
        if as_json:
            print_json(
                {"run": None, "state": "succeeded", "folder": None, "python": plan.python, "findings": [], "stages": []}
            )
        return FINE
    console(stderr=True).print(plan_details(plan, users_shell()), soft_wrap=False)
    if not yes:
        if not sys.stdin.isatty():
            raise UserError("Nothing was changed. There is no terminal to ask at, so pass --yes to run this plan.")
        if not click.confirm("Run this plan?", err=True):
            raise click.Abort
    return follow(start_run(plan), as_json)


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("more_data", nargs=-1, metavar="")
@click.option("--preset", default="tiny", show_default=True, metavar="NAME")
@click.option("--data", multiple=True, metavar="FILE ...", help="Text or JSONL. Default: a built-in sample.")
@click.option("--text-field", default="text", show_default=True, metavar="KEY", help="Where JSONL keeps the text.")
@click.option("--encoding", default="auto", show_default=True, metavar="NAME", help="Of the data files.")
@json_option
def init(
    folder: str,
    more_data: tuple[str, ...],
    preset: str,
    data: tuple[str, ...],
    text_field: str,
    encoding: str,
    as_json: bool,
) -> int:
    """Write DIR/trainwright.toml for a new pipeline.

    Example: trainwright init my-model --data corpus.jsonl
    """
    from ...recipes.project import create_project
    from ..render import program

    if more_data and not data:
        raise UserError(f"init takes one folder. To name data files, write --data {more_data[0]}")
    project = create_project(folder, preset=preset, data=[*data, *more_data], text_field=text_field, encoding=encoding)
    if as_json:
        print_json({"config": str(project.config_path)})
    else:
        print(f"Wrote {project.config_path}\nStart it with: {program()} run {quote(folder)}")
    return FINE


COMMANDS = (build, init)
