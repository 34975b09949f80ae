"""From a project or a command to its plan and what speaks against it, for the command line and the wizard alike."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..checks.findings import Finding, Fix, seen, worst_first
from ..core.control import require_free
from ..core.errors import UserError
from ..core.gather import gather_facts
from ..core.plans import Plan
from ..core.pythons import find_python, working_python
from ..core.schedulers import SCHEDULERS, Slurm
from ..core.schedulers.base import NoAnswer
from ..recipes.cluster.jobs import node_check, on_cluster
from ..recipes.cluster.limits import chosen_partition, judge_batches, judge_pjm, judge_slurm
from ..recipes.cluster.settings import requested, settled, spread_config
from ..recipes.config import Cluster, Config
from ..recipes.forecast.machine import Machine, cluster_machine, machine_from
from ..recipes.pipeline import chosen_calls, plan_command, plan_pipeline
from ..recipes.preflight import needed_modules, preflight, preflight_for_nodes
from ..recipes.project import Project
from ..recipes.stage_settings import StageCall, finished_stages, stage_calls


class CheckedPlan(NamedTuple):
    plan: Plan
    findings: list[Finding]


def placed(
    project: Project, python: str | None, known: dict[str | None, Machine] | None = None
) -> tuple[Project, Machine]:
    """The project as it would run, and on what. It imports nothing, and asks no scheduler. `known` is a cache."""
    if (cluster := _cluster_of(project)) != Cluster():
        cluster = settled(cluster, project.config)
        return _spread(project, cluster), cluster_machine(cluster)
    known = {} if known is None else known
    if python not in known:  # a Python that is named, and whose torch is a CPU build, leaves the GPUs out
        known[python] = machine_from(gather_facts(find_python(python) if python else sys.executable, quick=True))
    return replace(project, config=replace(project.config, cluster=Cluster())), known[python]


def project_plan(
    project: Project, python: str | None, only: Sequence[str] = (), *, afresh: bool = False, is_checked: bool = True
) -> CheckedPlan:
    """Only the stages that will not be skipped are checked, and only what they import is imported."""
    if (cluster := _cluster_of(project)) != Cluster():
        return _cluster_plan(project, cluster, python, only, afresh, is_checked)
    executable = working_python(python)
    if not is_checked:
        project, machine = placed(project, executable)
        return CheckedPlan(plan_pipeline(project, executable, machine, only, afresh), [])
    project = replace(project, config=replace(project.config, cluster=Cluster()))
    require_free(plan_pipeline(project, executable, only=only))
    needed = needed_modules(project, _pending(project, executable, Machine(), only, afresh))
    facts = gather_facts(executable, only_imports=needed)
    machine = machine_from(facts)
    findings = preflight(project, _pending(project, executable, machine, only, afresh), facts)
    return CheckedPlan(plan_pipeline(project, executable, machine, only, afresh), findings)


def _pending(
    project: Project, python: str, machine: Machine, only: Sequence[str], afresh: bool
) -> dict[str, StageCall]:
    finished = set() if afresh else finished_stages(project, stage_calls(project, python, machine))
    calls = chosen_calls(project, python, machine, only, afresh)
    return {name: call for name, call in calls.items() if name not in finished}


def _cluster_of(project: Project) -> Cluster:
    written = project.config.cluster
    return requested(replace(written, hostfile=project.path(written.hostfile)), [])


def _spread(project: Project, cluster: Cluster) -> Project:
    return replace(project, config=spread_config(project.config, cluster, project.output))


def _cluster_plan(
    project: Project, cluster: Cluster, python: str | None, only: Sequence[str], afresh: bool, is_checked: bool
) -> CheckedPlan:
    executable = _nodes_python(cluster, python)
    cluster, findings = _settle(cluster, project.config, is_checked)
    written, project, machine = project.config, _spread(project, cluster), cluster_machine(cluster)
    findings += judge_batches(written, project.config)
    plan = plan_pipeline(project, executable, machine, only, afresh)
    pending = _pending(project, executable, machine, only, afresh)
    if cluster.scheduler == "pjm":
        findings += judge_pjm(cluster, has_data_stages="tokenize" in pending and "pretrain" in pending)
    if is_checked:
        facts = None if cluster.python and not python else gather_facts(executable, quick=True)
        findings += preflight_for_nodes(project, pending, facts)
    finished = {step.name for step in plan.steps} - pending.keys()
    by_horovod = project.config.launch.launcher == "horovod" and cluster.scheduler in ("pjm", "pbs")
    plan = on_cluster(plan, cluster, finished=finished, all_reduce="horovod" if by_horovod else "torch")
    return CheckedPlan(plan, worst_first(findings))


def command_plan(command: list[str], python: str | None, changes: Sequence[str], *, is_checked: bool) -> CheckedPlan:
    cluster = requested(Cluster(), list(changes))
    if cluster == Cluster():
        return CheckedPlan(plan_command(command, os.getcwd(), working_python(python) if python else None), [])
    plan = plan_command(command, os.getcwd(), _nodes_python(cluster, python))
    cluster, findings = _settle(cluster, None, is_checked)
    advice = judge_pjm(cluster, has_data_stages=False) if cluster.scheduler == "pjm" else ()
    return CheckedPlan(on_cluster(plan, cluster, finished=set()), [*findings, *advice])


def node_check_plan(python: str | None, changes: Sequence[str], *, quick: bool) -> CheckedPlan:
    """Inside an allocation it examines that one. Elsewhere it is a short job of its own."""
    inside = next((name for name, one in SCHEDULERS.items() if one.job_variable in os.environ), None)
    found = inside or next((name for name, one in SCHEDULERS.items() if shutil.which(one.submitter)), None)
    has_place = any(change.startswith(("cluster.scheduler=", "cluster.hostfile=")) for change in changes)
    assumed = [f"cluster.scheduler={found}"] if found and not has_place else []
    cluster = requested(Cluster(), ["cluster.time=10m", *assumed, *changes])
    if cluster == Cluster():
        raise UserError("To compare nodes, the doctor needs a scheduler or a --hostfile.")
    executable, is_inside = _nodes_python(cluster, python), cluster.scheduler == inside
    if is_inside and not cluster.nodes:
        raise UserError("Say with --nodes how many nodes this allocation has.")
    cluster, findings = _settle(cluster, None, not is_inside)
    step = node_check(cluster, executable, [os.getcwd()], "" if quick else "torch")
    plan = Plan(kind="command", name="nodes", title=step.title, cwd=os.getcwd(), steps=[step], python=executable)
    return CheckedPlan(
        plan if is_inside else on_cluster(plan, replace(cluster, check_nodes="never"), finished=set()), findings
    )


def _nodes_python(cluster: Cluster, python: str | None) -> str:
    """It may be for another CPU, or on a disk that only the nodes have."""
    if cluster.python and not python:
        return cluster.python
    with contextlib.suppress(UserError):
        return working_python(python)
    return python if python and os.path.isabs(python) and cluster.scheduler == "pjm" else find_python(python)


def _settle(cluster: Cluster, config: Config | None, is_checked: bool) -> tuple[Cluster, list[Finding]]:
    scheduler = SCHEDULERS.get(cluster.scheduler)
    is_here = scheduler and shutil.which(scheduler.submitter)
    if scheduler and is_checked and not is_here:
        raise UserError(
            f"There is no {scheduler.submitter} here, so {scheduler.title} cannot be reached. "
            "Run this on a login node; --dry-run prints the job script anywhere."
        )
    if not (isinstance(scheduler, Slurm) and is_here):
        return settled(cluster, config), []
    try:
        partitions = scheduler.partitions()
    except NoAnswer as silence:
        unanswered = Finding(
            id="request.no-answer",
            severity="error",
            title="Slurm does not answer",
            evidence=[seen("Slurm", str(silence))],
            fixes=[Fix(summary="Try again later.")],
        )
        return settled(cluster, config), [unanswered] if is_checked else []
    cluster = settled(cluster, config, chosen_partition(cluster.partition, partitions))
    return cluster, list(judge_slurm(cluster, partitions)) if is_checked else []
