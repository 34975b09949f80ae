"""Start a stage's ranks through their launcher, and pass a request to stop on to them."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Callable, Iterator

from ...core.errors import UserError
from .job import STOPPED, Job, usable_cpus, write_json

PORT = "{port}"  # in a launcher's command
_LAUNCH = str(Path(__file__).with_name("launch.py"))
# Open MPI's options, in the form that other MPIs ignore. It would tie each rank to a single core.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def stop_flag(job: Job) -> Path:
    """A file, since a launcher that gets a signal kills its ranks before a large checkpoint is written."""
    return job.folder / ".stop"


def training_flag(job: Job) -> Path:
    """There while the ranks look at `stop_flag`. Before that they have nothing to save."""
    return job.folder / ".training"


def train_on_ranks(job: Job, train: Callable[[Job], None]) -> None:
    """Returns once the folder holds the finished model."""
    if (job.folder / "model").exists():
        return
    for flag in (stop_flag(job), training_flag(job)):
        flag.unlink(missing_ok=True)
    if job.command:
        settings = job.folder / ".settings.json"  # not in the command, which some launchers hand to a shell
        write_json(settings, job.settings)

        def ask_to_stop(launcher: subprocess.Popen[bytes]) -> None:
            with contextlib.suppress(OSError):
                stop_flag(job).touch()
            if not (training_flag(job).exists() and stop_flag(job).exists()):
                launcher.terminate()

        run_launcher(job, [*job.command, _LAUNCH, job.name, str(job.output), f"@{settings}", "--rank"], ask_to_stop)
    else:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        train(job)
    if not (job.folder / "model").exists():
        sys.exit(STOPPED)


def run_launcher(
    job: Job, command: list[str], ask_to_stop: Callable[[subprocess.Popen[bytes]], None], cwd: str | None = None
) -> None:
    """Exits as the launcher did, unless that succeeded."""
    port, launch = str(free_port()), job.settings["launch"]
    environment = {
        "OMP_NUM_THREADS": str(max(1, usable_cpus() // launch["processes"])),
        **(_OPEN_MPI if launch["launcher"] in ("mpirun", "horovod") else {}),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    if launch["device"] == "cpu":
        environment["DS_ACCELERATOR"] = "cpu"
    argv = [port if word == PORT else word for word in command]
    try:
        # In a session of its own, so that a signal to this process's group reaches it only through `ask_to_stop`.
        launcher = subprocess.Popen(argv, env=environment, cwd=cwd, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        raise UserError(f"Cannot start {argv[0]}: {error.strerror}.") from None
    with on_stop(lambda: ask_to_stop(launcher)):
        exit_as(launcher.wait(), argv[0])


def exit_as(exit_code: int, program: str) -> None:
    if exit_code < 0:
        print(f"trainwright: {os.path.basename(program)} was killed by {signal.Signals(-exit_code).name}")
    if exit_code:
        sys.exit(exit_code if exit_code > 0 else 128 - exit_code)


@contextlib.contextmanager
def on_stop(action: Callable[[], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: action()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
