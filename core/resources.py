"""Sample GPUs, CPU and RAM for the monitor."""

import psutil
from msgspec import Struct

from .facts import Driver, Fact


class HostLoad(Struct, kw_only=True, frozen=True):
    cpu_percent: float
    cpu_count: int | None
    memory_used_bytes: int
    memory_total_bytes: int


class Sampler:
    """`host` and `gpus` are apart so that a hung driver costs only the GPU figures. Call each from one thread."""

    def __init__(self) -> None:
        from .nvml import Nvml

        self._nvml = Nvml()

    def host(self, seconds: float) -> HostLoad:
        """Blocks for `seconds`, over which the CPU load is measured."""
        cpu_percent = psutil.cpu_percent(interval=seconds)
        memory = psutil.virtual_memory()
        return HostLoad(
            cpu_percent=cpu_percent,
            cpu_count=psutil.cpu_count(),
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
        )

    def gpus(self) -> Fact[Driver]:
        return self._nvml.read()
