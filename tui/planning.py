"""Fetch the facts that a recipe needs in order to plan."""

from pathlib import Path

from ..core.facts import present
from ..core.gather import gather_facts
from ..core.plans import Plan
from ..core.pythons import find_python
from ..core.storage import require_writable
from ..core.venvs import default_venv, holds_venv, python_in
from ..recipes.builds import find_recipe
from ..recipes.environment import BuildOptions, can_install_into


def plan_build(
    recipe: str, python: str | None, *, stack: str | None = None, venv: Path | None = None, cuda: str | None = None
) -> Plan:
    """Plan for `python`, or for the folder `venv`. A working venv there is completed, not made again."""
    make_plan = find_recipe(recipe).plan
    facts = gather_facts(find_python(python), quick=True, for_build=True)
    examined = present(facts.python)
    if venv is None and examined and not can_install_into(examined):
        venv = default_venv()
    if venv and holds_venv(venv):
        its_facts = gather_facts(str(python_in(venv)), quick=True, for_build=True)
        if present(its_facts.python):
            facts, venv = its_facts, None
    if venv:
        require_writable(venv, "the environment")
    return make_plan(facts, BuildOptions(stack=stack, new_venv=str(venv) if venv else None, cuda=cuda))
