"""The head of a job script. config_rules.py has made sure that each value is one plain word."""

from ..config import Cluster

UNIT = 12  # Fugaku's nodes come in Tofu units of 2x3x2


def directives(cluster: Cluster) -> list[str]:
    prefix = {"slurm": "#SBATCH", "pbs": "#PBS", "pjm": "#PJM"}[cluster.scheduler]
    ours = {"slurm": _slurm, "pbs": _pbs, "pjm": _pjm}[cluster.scheduler](cluster)
    theirs = [line.strip().removeprefix(prefix).strip() for line in cluster.directives]
    return [f"{prefix} {line}" for line in (*ours, *theirs) if line]


def _slurm(cluster: Cluster) -> list[str]:
    gpus = ":".join(filter(None, ("gpu", cluster.gpu_type, str(cluster.gpus_per_node))))
    return [
        f"--nodes={cluster.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={cluster.cpus_per_node}",
        f"--gres={gpus}" * bool(cluster.gpus_per_node),
        f"--mem={cluster.memory}" * bool(cluster.memory),
        f"--time={cluster.time}",
        f"--partition={cluster.partition}" * bool(cluster.partition),
        f"--account={cluster.account}" * bool(cluster.account),
        "--requeue" * bool(cluster.requeues),
    ]


def _pbs(cluster: Cluster) -> list[str]:
    each = {"ncpus": cluster.cpus_per_node, "ngpus": cluster.gpus_per_node, "mpiprocs": cluster.processes_per_node}
    chunk = [f"{name}={count}" for name, count in each.items() if count]
    chunk += [f"mem={cluster.memory.lower()}b"] * bool(cluster.memory)
    return [
        f"-l select={':'.join([str(cluster.nodes), *chunk])}",
        "-l place=scatter" * (cluster.nodes > 1),  # or two chunks may share a host
        f"-l walltime={cluster.time}",
        f"-q {cluster.partition}" * bool(cluster.partition),
        f"-P {cluster.account}" * bool(cluster.account),
        "-S /bin/bash",
        "-j oe",
    ]


def _pjm(cluster: Cluster) -> list[str]:
    return [
        f"-L rscgrp={cluster.partition}" * bool(cluster.partition),
        f"-L elapse={cluster.time}",
        f"-L node={pjm_shape(cluster)}",
        f"--mpi max-proc-per-node={cluster.processes_per_node}" * (cluster.processes_per_node > 1),
        f"-g {cluster.account}" * bool(cluster.account),
        "-j",
        "-S",
    ]


def pjm_shape(cluster: Cluster) -> str:
    """Fugaku's nodes talk fastest within a unit of 12, so whole units are laid side by side. It has no GPUs."""
    nodes = cluster.nodes
    is_whole_units = nodes > UNIT and nodes % UNIT == 0 and not cluster.gpus_per_node
    return cluster.shape or (f"{nodes // UNIT}x{UNIT}:torus" if is_whole_units else str(nodes))
