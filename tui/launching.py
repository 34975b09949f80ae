"""From a project to its plan and what speaks against it, for the command line and the wizard alike."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..checks.findings import Finding
from ..core.gather import gather_facts
from ..core.plans import Plan
from ..core.pythons import find_python
from ..recipes.forecast.machine import Machine, machine_from
from ..recipes.pipeline import chosen_calls, plan_pipeline
from ..recipes.preflight import needed_modules, preflight
from ..recipes.project import Project
from ..recipes.stage_settings import StageCall, finished_stages, stage_calls


class CheckedPlan(NamedTuple):
    plan: Plan
    findings: list[Finding]


def this_machine(python: str | None) -> Machine:
    """Imports nothing. A Python that is named, and whose torch is a CPU build, leaves the GPUs out."""
    return machine_from(gather_facts(find_python(python) if python else sys.executable, quick=True))


def checked_plan(project: Project, python: str, only: Sequence[str] = (), afresh: bool = False) -> CheckedPlan:
    """Only the stages that will not be skipped are checked, and only what they import is imported."""
    finished = set() if afresh else finished_stages(project, stage_calls(project, python, Machine()))

    def pending(machine: Machine) -> dict[str, StageCall]:
        calls = chosen_calls(project, python, machine, only, afresh)
        return {name: call for name, call in calls.items() if name not in finished}

    facts = gather_facts(python, only_imports=needed_modules(project, pending(Machine())))
    machine = machine_from(facts)
    findings = preflight(project, pending(machine), facts)
    return CheckedPlan(plan_pipeline(project, python, machine, only, afresh), findings)
