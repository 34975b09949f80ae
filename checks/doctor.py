"""Facts in, findings out, the root cause first."""

from collections.abc import Iterator

from msgspec.structs import replace

from ..core.facts import Facts
from .findings import TRAINING_ENV, Finding, Fix, seen, worst_first
from .machine.apex import check_apex
from .machine.driver import check_driver
from .machine.imports import check_imports, check_missing
from .machine.modules import check_modules
from .machine.nccl import check_nccl_interface, check_nccl_library
from .machine.python import check_pip, check_python
from .machine.toolkit import check_toolkit
from .machine.torch_gpu import check_torch_on_gpu
from .situation import Check, Situation

# The checks of the python and driver facts word their failures themselves.
_PLAIN_FACTS = {
    "host": "the operating system",
    "toolkits": "the CUDA toolkits",
    "modules": "the loaded modules",
    "pip_settings": "pip's settings",
}


def _check_unknowns(situation: Situation) -> Iterator[Finding]:
    """Unknown never counts as a pass."""
    for name, subject in _PLAIN_FACTS.items():
        fact = getattr(situation.facts, name)
        if fact and fact.status in ("failed", "timed_out"):
            yield Finding(
                id=f"unknown.{name}",
                severity="warning",
                title=f"Could not examine {subject}",
                cause="The probe did not finish, so nothing here says whether this part is well.",
                evidence=[seen("probe", fact.detail)],
            )


# From the ground up, so that among findings of one severity a cause comes before its effects.
CHECKS: tuple[Check, ...] = (
    check_python,
    check_driver,
    check_imports,
    check_torch_on_gpu,
    check_missing,
    check_toolkit,
    check_modules,
    check_apex,
    check_nccl_library,
    check_nccl_interface,
    check_pip,
    _check_unknowns,
)


def diagnose(facts: Facts, stack: str | None = None) -> list[Finding]:
    """Works on unfinished Facts too: a check stays silent until what it needs is there."""
    situation = Situation(facts, stack)
    return worst_first(finding for check in CHECKS for finding in check(situation))


def diagnose_before_new_venv(facts: Facts, stack: str, folder: str) -> list[Finding]:
    """The machine, and the Python that `folder` is to be made from. That Python's own packages will not matter."""
    if facts.python and facts.python.value:
        bare = replace(facts.python.value, packages={}, modules={}, torch=None)
        facts = replace(facts, python=replace(facts.python, value=bare))
    situation = Situation(facts, stack)
    checks = (check_python, check_driver, check_modules, _check_unknowns)
    make = situation.command(
        "trainwright", "build", TRAINING_ENV, "--python", facts.target, "--for", stack, "--venv", folder
    )
    not_made = Finding(
        id="environment.not-made",
        severity="warning",
        title="The new environment has yet to be made",
        cause=f"It will hold what {situation.stack.title} needs, with the torch build that suits this machine.",
        evidence=[seen(folder, "no environment there")],
        fixes=[Fix(summary="Make it. You will see the plan first.", commands=[make], recipe=TRAINING_ENV)],
    )
    return worst_first([not_made, *(finding for check in checks for finding in check(situation))])
