"""Whether this torch can use these GPUs."""

import re
from collections.abc import Iterable, Iterator

from ...core.facts import Driver, TorchBuild, TorchRuntime
from ...core.shell import unset_variable
from ...core.text import join_words
from ..findings import REPLACE_TORCH, Finding, Fix, seen
from ..situation import Situation, release


def runs_on(architectures: Iterable[str], capability: str) -> bool:
    """CUDA's rule: sm_XY runs on X.Y and later minors of X; compute_XY (PTX) on anything later."""
    gpu = release(capability)
    for name in architectures:
        if found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name):
            built = (int(found[2]), int(found[3]))
            reaches_later_majors = found[1] == "compute" and not found[4]
            if built == gpu or (found[4] != "a" and built <= gpu and (built[0] == gpu[0] or reaches_later_majors)):
                return True
    return False


def check_torch_on_gpu(situation: Situation) -> Iterator[Finding]:
    torch, driver, runtime = situation.torch, situation.driver, situation.torch_runtime
    if not (torch and driver and situation.gpus) or torch.hip:
        return
    replace = situation.recipe_fix(REPLACE_TORCH, "Install the torch build that suits this driver and these GPUs.")
    if torch.cuda is None:
        yield Finding(
            id="torch.cpu-only",
            severity="error",
            title=f"torch {torch.version} is a CPU-only build, but this machine has a GPU",
            cause="This build holds no CUDA code, so training would run on the CPU without a word.",
            evidence=[seen("torch/version.py", "cuda = None"), seen("NVML", f"GPU: {situation.gpus[0].name}")],
            fixes=[replace],
        )
    elif situation.waits_for("torch"):
        return
    elif runtime and runtime.cuda_available:
        yield _judge_kernels(torch, runtime, replace)
    # A newer minor version of the driver's major runs: NVIDIA's "minor version compatibility".
    elif driver.cuda and release(torch.cuda)[0] > release(driver.cuda)[0]:
        yield _driver_too_old(torch, driver, runtime, replace)
    elif runtime:
        yield _unavailable(situation, driver, runtime)


def _judge_kernels(torch: TorchBuild, runtime: TorchRuntime, replace: Fix) -> Finding:
    evidence = [seen("torch.cuda.get_arch_list()", " ".join(runtime.architectures))]
    lacking = sorted({one for one in runtime.capabilities if not runs_on(runtime.architectures, one)})
    if lacking and runtime.architectures:
        return Finding(
            id="torch.architecture",
            severity="error",
            title=f"torch {torch.version} has no kernels for compute capability {join_words(lacking)}",
            cause='Each build covers some GPU generations. This one will fail with "no kernel image is available".',
            evidence=evidence,
            fixes=[replace],
        )
    count = len(runtime.capabilities)
    title = f"torch can use {'the GPU' if count == 1 else f'{count} GPUs'}, with CUDA {torch.cuda}"
    return Finding(id="torch.gpu-ok", severity="ok", title=title, evidence=evidence)


def _driver_too_old(torch: TorchBuild, driver: Driver, runtime: TorchRuntime | None, replace: Fix) -> Finding:
    major = release(torch.cuda)[0]
    return Finding(
        id="torch.driver-too-old",
        severity="error",
        title=f"torch is built for CUDA {torch.cuda}, but driver {driver.version} only reaches CUDA {driver.cuda}",
        cause=f"A CUDA {major} build needs a driver of the CUDA {major} generation or later.",
        evidence=[
            seen("torch/version.py", f"{torch.version}, cuda = {torch.cuda}"),
            seen("NVML", f"driver {driver.version}, CUDA {driver.cuda}"),
            *([seen("torch.cuda.init()", runtime.cuda_error)] if runtime and runtime.cuda_error else []),
        ],
        fixes=[replace, Fix(summary=f"Or upgrade the NVIDIA driver to one for CUDA {major}.")],
    )


def _unavailable(situation: Situation, driver: Driver, runtime: TorchRuntime) -> Finding:
    evidence = [seen("torch.cuda.init()", runtime.cuda_error or "no devices")]
    visible = situation.host.variables.get("CUDA_VISIBLE_DEVICES")
    # CUDA stops reading the list at its first invalid entry.
    first = (visible or "").split(",")[0].strip()
    indexes = [str(gpu.index) for gpu in driver.gpus]
    names_a_gpu = first.startswith(("GPU-", "MIG-")) or first in indexes
    if visible is not None and not names_a_gpu:
        return Finding(
            id="torch.gpus-hidden",
            severity="warning" if first in ("", "-1") else "error",
            title="CUDA_VISIBLE_DEVICES hides every GPU from torch",
            cause=f"It names none of this machine's GPUs, which are: {', '.join(indexes)}.",
            evidence=[*situation.variables("CUDA_VISIBLE_DEVICES"), *evidence],
            fixes=[Fix(summary="Unset it.", commands=[unset_variable("CUDA_VISIBLE_DEVICES", situation.host.shell)])],
        )
    ask = situation.command(situation.facts.target, "-c", "import torch; torch.cuda.init()")
    return Finding(
        id="torch.cuda-unavailable",
        severity="error",
        title="The driver lists a GPU, but torch cannot start CUDA",
        cause="The versions fit, so the cause lies elsewhere. torch's own words are the best lead.",
        evidence=[*evidence, *situation.variables("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "LD_PRELOAD")],
        fixes=[
            Fix(summary="See the whole error, then try it in a fresh shell with no modules loaded.", commands=[ask])
        ],
    )
