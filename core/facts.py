"""What is known about a machine and one of its Pythons. This is also the format of `doctor --save`."""

import socket
import time
from pathlib import Path
from typing import Generic, Literal, TypeVar

from msgspec import Struct

from .errors import UserError
from .shell import Shell
from .storage import read_record, write_record

FACTS_VERSION = 1

Value = TypeVar("Value")
Status = Literal["present", "absent", "failed", "timed_out"]
PythonKind = Literal["venv", "conda", "pyenv", "system"]
DriverProblem = Literal["not_loaded", "mismatch", "other"]


class Fact(Struct, Generic[Value], kw_only=True, frozen=True):
    """One observation. A failed or timed-out fact may still carry the part that was learned."""

    status: Status
    value: Value | None = None
    detail: str = ""
    host: str = ""
    time: float = 0


def observed(status: Status, value: Value | None = None, detail: str = "") -> Fact[Value]:
    return Fact(status=status, value=value, detail=detail, host=socket.gethostname(), time=time.time())


def present(fact: Fact[Value] | None) -> Value | None:
    """The value of a fact that was fully observed."""
    return fact.value if fact and fact.status == "present" else None


class Host(Struct, kw_only=True, frozen=True):
    system: str  # Linux, Windows or Darwin
    machine: str
    glibc: str | None = None
    shell: Shell = "sh"
    cwd: str = ""
    container: bool = False
    nvidia_cards: int = 0  # on the PCI bus, with or without a driver
    scheduler: str | None = None
    in_job: bool = False
    interfaces: list[str] = []  # those with an IP address
    variables: dict[str, str] = {}


class Package(Struct, kw_only=True, frozen=True):
    version: str
    location: str = ""
    summary: str = ""


class TorchBuild(Struct, kw_only=True, frozen=True):
    """Read from torch/version.py, without importing torch."""

    version: str
    cuda: str | None = None
    hip: str | None = None


class Python(Struct, kw_only=True, frozen=True):
    executable: str
    version: str
    prefix: str = ""
    kind: PythonKind = "system"
    is_shell_default: bool = False
    externally_managed: bool = False
    writable: bool = True
    has_ensurepip: bool = True
    packages: dict[str, Package] = {}  # by normalised distribution name
    modules: dict[str, str] = {}  # where `import NAME` would look
    torch: TorchBuild | None = None


class PipCommand(Struct, kw_only=True, frozen=True):
    """The `pip` on PATH, and the folder that it was loaded from."""

    path: str
    location: str


class PipSettings(Struct, kw_only=True, frozen=True):
    index_url: str | None = None
    extra_index_urls: list[str] = []
    find_links: list[str] = []
    no_index: bool = False
    torch_wheels: list[str] = []  # file names in the local find-links folders


class Gpu(Struct, kw_only=True, frozen=True):
    index: int
    name: str | None = None
    capability: str | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    error: str | None = None  # why this GPU does not answer


class Driver(Struct, kw_only=True, frozen=True):
    version: str | None = None
    cuda: str | None = None
    gpus: list[Gpu] = []
    problem: DriverProblem | None = None


class Toolkit(Struct, kw_only=True, frozen=True):
    home: str
    version: str | None = None  # None: it has no nvcc that runs
    has_headers: bool = True


class Toolkits(Struct, kw_only=True, frozen=True):
    selected: Toolkit | None = None  # the one that torch's extension builder would take
    selected_by: str = ""
    others: list[Toolkit] = []


class Modules(Struct, kw_only=True, frozen=True):
    system: str
    loaded: list[str] = []
    available: list[str] = []


class TorchRuntime(Struct, kw_only=True, frozen=True):
    cuda_available: bool = False
    cuda_error: str = ""
    capabilities: list[str] = []  # of the GPUs that torch sees
    architectures: list[str] = []  # that it has kernels for: sm_80, compute_90
    nccl_built_for: str | None = None
    nccl_loaded: str | None = None
    nccl_library: str | None = None


class Import(Struct, kw_only=True, frozen=True):
    """What happened when a module was really imported."""

    version: str | None = None
    file: str | None = None
    error: str = ""  # the first exception of the chain, as Python prints it
    frames: list[str] = []  # where it raised, crashed or hung, innermost last
    signal: str | None = None
    imported: bool = False
    torch: TorchRuntime | None = None


class Facts(Struct, kw_only=True, frozen=True):
    """A field is None until its probe has finished."""

    version: int = FACTS_VERSION
    target: str
    quick: bool = False
    host: Fact[Host] | None = None
    python: Fact[Python] | None = None
    pip_command: Fact[PipCommand] | None = None
    pip_settings: Fact[PipSettings] | None = None
    driver: Fact[Driver] | None = None
    toolkits: Fact[Toolkits] | None = None
    modules: Fact[Modules] | None = None
    imports: dict[str, Fact[Import]] = {}
    pending: list[str] = []  # names of the probes still running


def save_facts(facts: Facts, path: Path) -> None:
    try:
        write_record(path, facts)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def load_facts(path: Path) -> Facts:
    return read_record(path, Facts, newest_version=FACTS_VERSION, what="a file saved by `trainwright doctor --save`")
