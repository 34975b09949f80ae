"""Facts about the NVIDIA driver and the CUDA toolkits."""

import glob
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec

from ..facts import Driver, Fact, Toolkit, Toolkits, observed
from ..processes import capture, environment_for, own_command

_WINDOWS_HOMES = "C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*.*"
_USUAL_HOMES = ("/usr/local/cuda*", "/opt/cuda*", _WINDOWS_HOMES)


def probe_driver(timeout: float) -> Fact[Driver]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        outcome = capture(own_command("core.nvml", str(result)), timeout)
        if result.exists():
            return msgspec.json.decode(result.read_bytes(), type=Fact[Driver])
    if outcome.exit_code is None:
        return observed("timed_out", detail=f"NVML gave no answer in {timeout:g} s")
    return observed("failed", Driver(problem="other"), outcome.output.strip()[-500:] or "NVML crashed")


def probe_toolkits(python: str, timeout: float) -> Fact[Toolkits]:
    path = environment_for(python)["PATH"]
    on_path = [found for folder in path.split(os.pathsep) if (found := shutil.which("nvcc", path=folder))]
    selected_home, selected_by = _home_that_torch_takes(on_path)
    homes = [os.path.dirname(os.path.dirname(nvcc)) for nvcc in on_path]
    homes += [home for pattern in _USUAL_HOMES for home in sorted(glob.glob(pattern))]
    # /usr/local/cuda is usually a link to a numbered folder; the later, numbered name stays.
    distinct = {os.path.realpath(home): home for home in homes}
    selected = None
    if selected_home:
        distinct.pop(os.path.realpath(selected_home), None)
        selected = _examine(selected_home, timeout)
    others = [toolkit for home in distinct.values() if (toolkit := _examine(home, timeout)).version]
    return observed("present", Toolkits(selected=selected, selected_by=selected_by, others=others))


def _home_that_torch_takes(on_path: list[str]) -> tuple[str | None, str]:
    """The order of `_find_cuda_home` in torch.utils.cpp_extension (torch 2.13)."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            return os.environ[variable], variable
    if on_path:
        return os.path.dirname(os.path.dirname(on_path[0])), "PATH"
    return next(iter(glob.glob(_WINDOWS_HOMES if sys.platform == "win32" else "/usr/local/cuda")), None), "default"


def _examine(home: str, timeout: float) -> Toolkit:
    try:
        release = re.search(r"release (\d+\.\d+)", capture([os.path.join(home, "bin", "nvcc"), "-V"], timeout).output)
    except OSError:
        release = None
    folders = ("include", "targets/*/include")  # conda keeps the headers under targets/
    has_headers = any(glob.glob(f"{glob.escape(home)}/{folder}/cuda_runtime.h") for folder in folders)
    return Toolkit(home=home, version=release[1] if release else None, has_headers=has_headers)
