"""Facts about the operating system and the shell that trainwright was started from."""

import contextlib
import os
import platform
import re
import shutil
import socket
from pathlib import Path

import psutil

from ..facts import Fact, Host, observed
from ..shell import users_shell
from ..text import mask_passwords

# The only variables that are ever stored or shown.
_ALLOWED_VARIABLES = re.compile(
    r"CUDA_(HOME|PATH|VISIBLE_DEVICES)|NCCL_(SOCKET_IFNAME|DEBUG|IB_DISABLE|P2P_DISABLE)"
    r"|LD_(LIBRARY_PATH|PRELOAD)|PYTHON(PATH|HOME)|VIRTUAL_ENV|CONDA_PREFIX"
)
_SCHEDULERS = {"slurm": ("sbatch", "SLURM_JOB_ID"), "pjm": ("pjsub", "PJM_JOBID"), "pbs": ("qsub", "PBS_JOBID")}
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"


def probe_host() -> Fact[Host]:
    library, version = platform.libc_ver()
    host = Host(
        system=platform.system(),
        machine=platform.machine().lower().replace("amd64", "x86_64"),
        glibc=version if library == "glibc" else None,
        shell=users_shell(),
        cwd=os.getcwd(),
        container=any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d"))),
        nvidia_cards=_count_nvidia_cards(),
        scheduler=next((name for name, (submit, _) in _SCHEDULERS.items() if shutil.which(submit)), None),
        in_job=any(job_id in os.environ for _, job_id in _SCHEDULERS.values()),
        interfaces=_interfaces(),
        variables={
            name: mask_passwords(value) for name, value in os.environ.items() if _ALLOWED_VARIABLES.fullmatch(name)
        },
    )
    return observed("present", host)


def _count_nvidia_cards() -> int:
    count = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_VENDOR_ID
            count += is_nvidia and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER_CLASS)
    return count


def _interfaces() -> list[str]:
    try:
        addresses = psutil.net_if_addrs()
    except OSError:
        return []
    families = (socket.AF_INET, socket.AF_INET6)
    return sorted(name for name, found in addresses.items() if any(one.family in families for one in found))
