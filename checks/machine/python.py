"""The interpreter and its pip."""

from collections.abc import Iterator

from ...core.facts import Fact, Python
from ...core.shell import unset_variable
from ..findings import TRAINING_ENV, Finding, Fix, seen
from ..situation import Situation, release

_KINDS = {"venv": "a venv", "conda": "a conda environment", "pyenv": "pyenv", "system": "the system"}
_OLDEST_CURRENT = (3, 10)  # for torch 2.9 and later: see data/torch_releases.toml


def check_python(situation: Situation) -> Iterator[Finding]:
    fact, python = situation.facts.python, situation.python
    if fact is None:
        return
    if python is None:
        yield _unusable(situation, fact)
    elif release(python.version) < _OLDEST_CURRENT and python.torch is None:
        yield Finding(
            id="python.old",
            severity="warning",
            title=f"Python {python.version} limits you to old releases of torch",
            cause="torch 2.9 and later need Python 3.10. Older releases work, but lack the newest GPUs.",
            evidence=[seen("interpreter", python.executable)],
            fixes=[Fix(summary="Make the training environment from Python 3.10 or later.")],
        )
    else:
        yield Finding(
            id="python.ok",
            severity="ok",
            title=f"Python {python.version}, from {_KINDS[python.kind]}",
            evidence=[seen("interpreter", python.executable)],
        )


def _unusable(situation: Situation, fact: Fact[Python]) -> Finding:
    target = situation.facts.target
    if fact.value and release(fact.value.version) < (3, 8):
        return Finding(
            id="python.too-old",
            severity="error",
            title=f"Python {fact.value.version} is too old",
            cause="torch 2 needs Python 3.8 or later, and so does this examination.",
            evidence=[seen("interpreter", target)],
            fixes=[Fix(summary="Choose Python 3.10 or later with --python. On a cluster, load a Python module.")],
        )
    suspects = [name for name in ("PYTHONHOME", "PYTHONPATH") if name in situation.host.variables]
    fixes = [
        Fix(summary=f"Try again without {name}.", commands=[unset_variable(name, situation.host.shell)])
        for name in suspects
    ]
    fixes.append(Fix(summary="See what it says by itself.", commands=[situation.command(target, "-c", "import site")]))
    return Finding(
        id="python.broken",
        severity="error",
        title=f"{target} {'does not answer' if fact.status == 'timed_out' else 'does not start as a Python'}",
        cause="It could not run a script that uses only the standard library, so nothing in it was examined.",
        evidence=[seen(target, fact.detail), *situation.variables(*suspects)],
        fixes=fixes,
    )


def check_pip(situation: Situation) -> Iterator[Finding]:
    python, command = situation.python, situation.facts.pip_command
    if python is None or command is None:
        return
    own = python.packages.get("pip")
    use_module = Fix(summary="Call pip through the interpreter.", commands=[situation.pip("--version")])
    # Which `pip` is on PATH matters only for the interpreter that is on PATH too.
    if python.is_shell_default and command.value and own and command.value.location != own.location:
        yield Finding(
            id="pip.other-python",
            severity="warning",
            title="`pip` installs into another Python than `python`",
            cause="What you install with a bare `pip` will not be importable here.",
            evidence=[
                seen(command.value.path, f"pip from {command.value.location}"),
                seen(python.executable, f"pip from {own.location}"),
            ],
            fixes=[use_module],
        )
    elif python.is_shell_default and own and command.status in ("failed", "timed_out"):
        yield Finding(
            id="pip.broken",
            severity="warning",
            title="The `pip` command does not work",
            cause="Its script names an interpreter by path, which breaks when an environment is moved or removed.",
            evidence=[seen("pip --version", command.detail)],
            fixes=[use_module],
        )
    elif python.externally_managed:
        yield Finding(
            id="pip.externally-managed",
            severity="info",
            title="pip may not install into this Python",
            cause="It is marked as externally managed (PEP 668), so packages belong in a venv.",
            evidence=[seen("interpreter", python.executable)],
            fixes=[situation.recipe_fix(TRAINING_ENV, "Make a training environment.")],
        )
    elif own is None:
        yield _missing_pip(situation, python)
    else:
        yield Finding(id="pip.ok", severity="ok", title=f"pip {own.version}", evidence=[seen("pip", own.location)])


def _missing_pip(situation: Situation, python: Python) -> Finding:
    stranger = situation.facts.pip_command and situation.facts.pip_command.value if python.is_shell_default else None
    ensure = Fix(summary="Add pip.", commands=[situation.command(python.executable, "-m", "ensurepip")])
    return Finding(
        id="pip.other-python" if stranger else "pip.missing",
        severity="warning" if stranger else "info",
        title="`pip` installs into another Python than `python`" if stranger else "This Python has no pip",
        cause="This Python has no pip of its own, which is usual for an environment made by uv.",
        evidence=[seen(stranger.path, f"pip from {stranger.location}")] if stranger else [],
        fixes=[ensure] if python.has_ensurepip else [Fix(summary="Install your distribution's python3-venv package.")],
    )
