"""Talk to Slurm, PJM and PBS through their commands."""

from .base import Scheduler
from .pbs import Pbs
from .pjm import Pjm
from .slurm import Slurm

__all__ = ["SCHEDULERS", "Slurm"]

SCHEDULERS: dict[str, Scheduler] = {"slurm": Slurm(), "pjm": Pjm(), "pbs": Pbs()}
