"""The public Python names. docs/python.md describes them; every other module may change between releases."""

from .checks.doctor import diagnose
from .checks.explain import explain_logs
from .checks.findings import Evidence, Finding, Fix
from .core.control import resume_run, start_run, stop_run
from .core.errors import UserError
from .core.facts import Facts, load_facts, save_facts
from .core.gather import gather_facts
from .core.logs import log_of_text, open_logs
from .core.plans import Plan
from .core.pythons import find_python
from .core.runs import Run, Stage, Status, find_run, list_runs
from .recipes.pipeline import plan_command

__all__ = [
    "Evidence",
    "Facts",
    "Finding",
    "Fix",
    "Plan",
    "Run",
    "Stage",
    "Status",
    "UserError",
    "diagnose",
    "explain_logs",
    "find_python",
    "find_run",
    "gather_facts",
    "list_runs",
    "load_facts",
    "log_of_text",
    "open_logs",
    "plan_command",
    "resume_run",
    "save_facts",
    "start_run",
    "stop_run",
]
