"""Whether the training packages are there, and whether they really import."""

import os
import re
from collections.abc import Iterator

from ...core.facts import Fact, Import, Python
from ...core.logs import log_of_text
from ...core.shell import unset_variable
from ...core.text import join_words
from ..explain import UNRECOGNISED, explain_logs
from ..findings import REPLACE_TORCH, TRAINING_ENV, Evidence, Finding, Fix, seen
from ..situation import Situation
from .apex import is_unrelated_apex

_REPORTED = ("torch", "transformers", "accelerate", "sentencepiece", "deepspeed", "apex", "horovod")
_NEED_TORCH = ("transformers", "accelerate", "deepspeed", "apex")
# What the training-env recipe can install.
INSTALLABLE = ("torch", "transformers", "accelerate", "sentencepiece", "deepspeed")


def missing_modules(situation: Situation) -> list[str]:
    """What the stack needs and the Python lacks."""
    python = situation.python
    return [name for name in situation.stack.modules if not _is_installed(python, name)] if python else []


def _is_installed(python: Python, name: str) -> bool:
    # Any folder of that name can be imported, as an empty namespace package.
    return name in python.packages or python.modules.get(name, "").endswith((".py", ".pyc", ".so", ".pyd"))


def check_imports(situation: Situation) -> Iterator[Finding]:
    python = situation.python
    if python is None:
        return
    installed = [name for name in _REPORTED if _is_installed(python, name)]
    if situation.facts.quick:
        if installed:
            versions = [f"{name} {python.packages[name].version}" for name in installed if name in python.packages]
            yield Finding(
                id="import.not-tried",
                severity="info",
                title=f"Installed, but not imported: {', '.join(versions or installed)}",
                cause="--quick imports nothing, so whether these work is unknown.",
            )
        return
    if is_unrelated_apex(python):
        installed.remove("apex")
    facts = {name: fact for name in installed if (fact := situation.facts.imports.get(name))}
    broken = [name for name, fact in facts.items() if fact.status != "present"]
    # When torch is broken or missing, that is one cause, not one for each package that needs it.
    torch_is_sound = "torch" in facts and "torch" not in broken
    fallen = [name for name in broken if name in _NEED_TORCH and not torch_is_sound]
    for name, fact in facts.items():
        if name not in broken:
            yield _imported(situation, python, name, fact.value or Import())
        elif name not in fallen and not (name == "torch" and situation.waits_for(*_NEED_TORCH)):
            yield _broken(situation, python, name, fact, fallen if name == "torch" else [])
        elif name in fallen and "torch" not in installed and "torch" not in (fact.value or Import()).error:
            yield _broken(situation, python, name, fact, [])


def check_missing(situation: Situation) -> Iterator[Finding]:
    missing = missing_modules(situation)
    evidence = [seen(situation.facts.target, f"no module named {name}") for name in missing]
    if installable := [name for name in missing if name in INSTALLABLE]:
        verb = "is" if len(installable) == 1 else "are"
        # A guessed stack says what is likely to be needed, not what is.
        certain = situation.stack_is_chosen or "torch" in installable
        yield Finding(
            id="packages.missing",
            severity="error" if certain else "warning",
            title=f"{join_words(installable)} {verb} not installed",
            cause=f"Training with {situation.stack.title} {'needs' if certain else 'usually needs'} "
            f"{'it' if len(installable) == 1 else 'them'}.",
            evidence=[one for name, one in zip(missing, evidence, strict=True) if name in installable],
            fixes=[
                situation.recipe_fix(
                    TRAINING_ENV,
                    "Set up a training environment, with the torch build that suits this machine."
                    if "torch" in installable
                    else "Install what is missing, keeping your torch.",
                )
            ],
        )
    if "horovod" in missing:
        yield Finding(
            id="horovod.missing",
            severity="error",
            title="Horovod is not installed",
            cause="It is compiled against torch and MPI, so both must be there first.",
            evidence=evidence[-1:],
            fixes=[Fix(summary="Use your site's module or conda-forge's `horovod` package, which come ready built.")],
        )


def _imported(situation: Situation, python: Python, name: str, result: Import) -> Finding:
    if shadow := _shadow(situation, python, name):
        return shadow
    version = result.version or (python.packages[name].version if name in python.packages else "")
    return Finding(
        id=f"import.{name}.ok",
        severity="ok",
        title=" ".join(filter(None, [name, version, "imports"])),
        evidence=[seen(f"import {name}", result.file)] if result.file else [],
    )


def _shadow(situation: Situation, python: Python, name: str) -> Finding | None:
    """A script of the user's that is imported in place of the installed package."""
    origin, package = python.modules.get(name, ""), python.packages.get(name)
    if package is None or not origin.endswith(f"{name}.py") or origin.startswith(package.location + os.sep):
        return None
    return Finding(
        id=f"import.{name}.shadowed",
        severity="error",
        title=f"{origin} hides the installed {name}",
        cause="Python looks in the working folder and on PYTHONPATH before it looks at installed packages.",
        evidence=[seen(f"import {name}", origin), *situation.variables("PYTHONPATH")],
        fixes=[Fix(summary="Give that file another name.")],
    )


def _broken(situation: Situation, python: Python, name: str, fact: Fact[Import], fallen: list[str]) -> Finding:
    if shadow := _shadow(situation, python, name):
        return shadow
    result = fact.value or Import()
    action = "starting CUDA in torch" if result.imported else f"import {name}"
    retry = situation.command(python.executable, "-X", "faulthandler", "-c", f"import {name}")
    fixes = [Fix(summary="See it for yourself, with the whole traceback.", commands=[retry])]
    evidence = [seen("where", frame) for frame in reversed(result.frames[-2:])]
    if fact.status == "timed_out":
        kind, title = "hangs", f"{action} did not finish in {fact.detail}"
        cause = "It hangs, or the file system is very slow. The evidence shows where it was."
        fixes.insert(0, Fix(summary="If the file system is slow, give it longer with --timeout."))
    elif result.signal:
        kind, title = "crashes", f"{action} is killed by {result.signal}"
        cause = _CRASHES.get(result.signal, "Compiled code crashed, most often for a library of the wrong version.")
        evidence += situation.variables("LD_LIBRARY_PATH", "LD_PRELOAD")
        fixes.insert(0, _reinstall(situation, python, name))
    else:
        kind, title = "fails", f"{action} fails"
        evidence.insert(0, seen(action, result.error or fact.detail))
        cause, known_fixes, more = _explain_error(situation, python, result, fact.detail)
        fixes, evidence = [*known_fixes, *fixes], [*evidence, *more]
        if not cause:
            cause = "The error is not one that trainwright knows. The evidence shows where it was raised."
            fixes.append(_reinstall(situation, python, name))
    if fallen:
        cause += f" {join_words(fallen)} cannot be imported until torch can."
    return Finding(
        id=f"import.{name}.{kind}",
        severity="error" if name in situation.stack.modules else "info",
        title=title,
        cause=cause,
        evidence=evidence,
        fixes=fixes,
    )


_CRASHES = {
    "SIGILL": "It was compiled for instructions that this CPU lacks.",
    "SIGKILL": "Something killed it from outside, most often for exceeding a memory limit.",
    "SIGBUS": "A library file is probably cut short, as after an install onto a full disk.",
}


def _explain_error(
    situation: Situation, python: Python, result: Import, output: str
) -> tuple[str, list[Fix], list[Evidence]]:
    preload = situation.host.variables.get("LD_PRELOAD", "")
    if "nccl" in preload and re.search(r"undefined symbol: nccl", result.error):
        unset = Fix(summary="Stop preloading it.", commands=[unset_variable("LD_PRELOAD", situation.host.shell)])
        return "LD_PRELOAD forces an NCCL older than torch's own.", [unset], situation.variables("LD_PRELOAD")
    log = log_of_text("import", result.error or output)
    known = explain_logs([log], python=python.executable, shell=situation.host.shell)
    if not known or known[0].severity != "error" or known[0].id == UNRECOGNISED:
        return "", [], []
    loader = situation.variables("LD_LIBRARY_PATH", "LD_PRELOAD") if ".so" in result.error else []
    return f"{known[0].title}. {known[0].cause}", known[0].fixes, loader


def _reinstall(situation: Situation, python: Python, name: str) -> Fix:
    if name == "torch":
        return situation.recipe_fix(REPLACE_TORCH, "If its files are damaged, install torch afresh.")
    if name not in INSTALLABLE or name not in python.packages:
        return Fix(summary=f"Build {name} again, against the torch that is installed now.")
    # Without its dependencies, so that torch stays as it is.
    again = situation.pip("install", "--force-reinstall", "--no-deps", f"{name}=={python.packages[name].version}")
    return Fix(summary="If its files are damaged, install it afresh.", commands=[again])
