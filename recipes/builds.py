"""The build recipes, by the ids that findings name."""

from collections.abc import Callable
from typing import NamedTuple

from ..checks.findings import REPLACE_TORCH, TRAINING_ENV
from ..core.errors import UserError
from ..core.facts import Facts
from ..core.plans import Plan
from .environment import BuildOptions, plan_replace_torch, plan_training_env


class Recipe(NamedTuple):
    action: str  # short enough for a button
    summary: str
    plan: Callable[[Facts, BuildOptions], Plan]


RECIPES = {
    TRAINING_ENV: Recipe(
        "Install what is missing",
        "Make or complete an environment, with the torch that suits this machine",
        plan_training_env,
    ),
    REPLACE_TORCH: Recipe(
        "Replace torch", "Swap an environment's torch for the build that suits this machine", plan_replace_torch
    ),
}


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise UserError(f"There is no recipe called {name}. The recipes are: {', '.join(RECIPES)}.")
    return RECIPES[name]
