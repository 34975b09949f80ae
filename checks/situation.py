"""The Facts, with the questions that several checks ask of them."""

from collections.abc import Callable, Iterable

from packaging.version import InvalidVersion, Version

from ..core.facts import Facts, Gpu, Host, TorchBuild, TorchRuntime, present
from ..core.shell import command_line
from .findings import Evidence, Finding, Fix, Severity, seen
from .stacks import STACKS, infer_stack


class Situation:
    def __init__(self, facts: Facts, stack: str | None = None) -> None:
        self.facts = facts
        self.host = present(facts.host) or Host(system="", machine="")
        self.python = present(facts.python)
        self.driver = present(facts.driver)
        self.stack = STACKS[stack] if stack else infer_stack(self.python)
        self.stack_is_chosen = stack is not None

    @property
    def torch(self) -> TorchBuild | None:
        return self.python.torch if self.python else None

    @property
    def torch_cuda(self) -> str | None:
        return self.torch.cuda if self.torch else None

    @property
    def torch_runtime(self) -> TorchRuntime | None:
        imported = present(self.facts.imports.get("torch"))
        return imported.torch if imported else None

    @property
    def gpus(self) -> list[Gpu]:
        """Those that answer."""
        return [gpu for gpu in self.driver.gpus if not gpu.error] if self.driver else []

    @property
    def on_login_node(self) -> bool:
        return bool(self.host.scheduler) and not (self.host.in_job or self.gpus or self.host.nvidia_cards)

    def waits_for(self, *probes: str) -> bool:
        """A check that spoke before its facts were in could have to take its words back."""
        return any(name in self.facts.pending for name in probes)

    def if_compiling(self, severity: Severity) -> Severity:
        """What a stack does not need is never a warning."""
        return severity if self.stack.compiles else "info"

    def command(self, *argv: str) -> str:
        return command_line(argv, self.host.shell)

    def pip(self, *arguments: str) -> str:
        return self.command(self.python.executable if self.python else self.facts.target, "-m", "pip", *arguments)

    def recipe_fix(self, recipe: str, summary: str) -> Fix:
        command = self.command("trainwright", "build", recipe, "--python", self.facts.target, "--for", self.stack.name)
        return Fix(summary=summary, commands=[command], recipe=recipe)

    def variables(self, *names: str) -> list[Evidence]:
        return [
            seen("environment", f"{name}={self.host.variables[name]}") for name in names if name in self.host.variables
        ]


Check = Callable[[Situation], Iterable[Finding]]


def release(version: str | None) -> tuple[int, ...]:
    """`2.13.0+cpu` gives (2, 13, 0). What cannot be read gives (0,)."""
    try:
        return Version(version or "").release
    except InvalidVersion:
        return (0,)
