"""NCCL, which carries the traffic between GPUs."""

from collections.abc import Iterator

from ...core.shell import unset_variable
from ..findings import REPLACE_TORCH, Finding, Fix, seen
from ..situation import Situation, release


def check_nccl_library(situation: Situation) -> Iterator[Finding]:
    runtime = situation.torch_runtime
    if runtime is None or runtime.nccl_built_for is None or not situation.torch_cuda:
        return
    loaded = runtime.nccl_loaded or runtime.nccl_built_for
    evidence = [seen(runtime.nccl_library or "inside torch", f"NCCL {loaded}")]
    if release(loaded)[:2] >= release(runtime.nccl_built_for)[:2]:
        yield Finding(id="nccl.ok", severity="ok", title=f"NCCL {loaded} loads with torch", evidence=evidence)
        return
    forcing = [name for name in ("LD_PRELOAD", "LD_LIBRARY_PATH") if name in situation.host.variables]
    is_torchs_own = "/nvidia/nccl/" in (runtime.nccl_library or "") and "LD_PRELOAD" not in forcing
    if forcing and not is_torchs_own:
        unset = unset_variable(forcing[0], situation.host.shell)
        fix = Fix(summary=f"Take it out of {forcing[0]}, or unload the module that put it there.", commands=[unset])
    else:
        fix = situation.recipe_fix(REPLACE_TORCH, "Install torch afresh, with the NCCL that belongs to it.")
    yield Finding(
        id="nccl.older",
        severity="warning",
        title=f"NCCL {loaded} is loaded, but torch was built for {runtime.nccl_built_for}",
        cause="An older NCCL can lack what torch calls, which shows only when several GPUs work together.",
        evidence=[*evidence, *situation.variables(*forcing)],
        fixes=[fix],
    )


def check_nccl_interface(situation: Situation) -> Iterator[Finding]:
    host = situation.host
    setting = host.variables.get("NCCL_SOCKET_IFNAME")
    if not setting or not host.interfaces or situation.waits_for("python", "driver"):
        return
    if any(_selects(setting, interface) for interface in host.interfaces):
        return
    # A login node's interfaces are not the compute nodes', and CPU torch has no NCCL.
    matters = situation.torch_cuda and not situation.on_login_node
    yield Finding(
        id="nccl.no-interface",
        severity="info" if not matters else "error" if len(situation.gpus) > 1 else "warning",
        title=f"NCCL_SOCKET_IFNAME={setting} matches no network interface here",
        cause='Distributed training on this host would stop with "no socket interface found".',
        evidence=[*situation.variables("NCCL_SOCKET_IFNAME"), seen("interfaces", " ".join(host.interfaces))],
        fixes=[
            Fix(
                summary="Let NCCL choose, or name one of the interfaces above.",
                commands=[unset_variable("NCCL_SOCKET_IFNAME", host.shell)],
            )
        ],
    )


def _selects(setting: str, interface: str) -> bool:
    """NCCL's user guide: a list of prefixes; a leading ^ excludes them, and = makes them whole names."""
    names = setting.removeprefix("^")
    listed = [name.partition(":")[0] for name in names.removeprefix("=").split(",") if name]
    matches = interface in listed if names.startswith("=") else interface.startswith(tuple(listed))
    return matches != setting.startswith("^")
