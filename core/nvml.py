"""The one door to NVML. A call into a sick driver can hang, so use it from a child process or a daemon thread."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from .facts import Driver, DriverProblem, Fact, Gpu, observed

_PROBLEMS: dict[int, DriverProblem] = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "not_loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
}


class Nvml:
    """Starts NVML on first use and keeps it open, since starting it takes far longer than a sample."""

    def __init__(self, *, with_health: bool = False) -> None:
        self._started = False
        self._with_health = with_health

    def read(self) -> Fact[Driver]:
        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                return observed("absent", detail=str(error))
            return observed("failed", Driver(problem=_PROBLEMS.get(error.value, "other")), str(error))
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        driver = Driver(
            version=_optional(pynvml.nvmlSystemGetDriverVersion),
            cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            gpus=[_read_gpu(index, self._with_health) for index in range(count)],
        )
        return observed("present", driver)


def _read_gpu(index: int, with_health: bool) -> Gpu:
    name = None
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        name = _optional(pynvml.nvmlDeviceGetName, handle)
        # Version 2 leaves out what the driver reserves, as nvidia-smi does.
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        memory = memory or _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
        gpu = Gpu(
            index=index,
            name=name,
            capability=f"{capability[0]}.{capability[1]}" if capability else None,
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
            utilization_percent=rates.gpu if rates else None,
            temperature_celsius=_optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            power_watts=None if milliwatts is None else milliwatts / 1000,
        )
        return _with_health(gpu, handle) if with_health else gpu
    except pynvml.NVMLError as error:
        return Gpu(index=index, name=name, error=str(error))


def _with_health(gpu: Gpu, handle: object) -> Gpu:
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return msgspec.structs.replace(
        gpu,
        uuid=_optional(pynvml.nvmlDeviceGetUUID, handle),
        uncorrected_ecc_errors=_optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        process_ids=[process.pid for process in processes],
    )


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    """A field that this GPU or driver lacks is None, and costs none of the others."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
    except pynvml.NVMLLibraryMismatchError:  # a function that this older driver lacks
        return None


def main(result_path: str) -> None:
    Path(result_path).write_bytes(msgspec.json.encode(Nvml(with_health=True).read()))
