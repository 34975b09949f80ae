"""Checks on literal Facts, for machines that cannot be had."""

import pytest
from msgspec.structs import replace
from support import machine
from trainwright.checks.doctor import diagnose
from trainwright.checks.machine.torch_gpu import runs_on
from trainwright.core.facts import Driver, Import, Toolkit, Toolkits, TorchRuntime, observed


def severities(facts, stack=None):
    return {finding.id: finding.severity for finding in diagnose(facts, stack)}


def problems(facts, stack=None):
    return [name for name, severity in severities(facts, stack).items() if severity in ("error", "warning")]


def torch_says(**runtime):
    return {"torch": observed("present", Import(imported=True, torch=TorchRuntime(**runtime)))}


def toolkit(version, **fields):
    return observed("present", Toolkits(selected=Toolkit(home="/cuda", version=version), **fields))


def test_a_newer_minor_cuda_than_the_drivers_is_no_fault():
    assert problems(machine(gpus=["8.0"], driver_cuda="12.2", torch="2.9.1+cu128", quick=True)) == []


def test_what_torch_observes_beats_the_version_rule():
    """NVIDIA's forward compatibility package runs CUDA 13 on an older driver."""
    imports = torch_says(cuda_available=True, capabilities=["8.0"], architectures=["sm_80"])
    assert problems(machine(gpus=["8.0"], driver_cuda="12.2", torch="2.14.1+cu130", imports=imports)) == []


def test_a_check_waits_for_the_probe_that_could_contradict_it():
    assert problems(machine(gpus=["8.0"], driver_cuda="12.2", torch="2.14.1+cu130", pending=["torch"])) == []


def test_an_architecture_that_the_build_lacks():
    imports = torch_says(cuda_available=True, capabilities=["7.0"], architectures=["sm_75", "compute_120"])
    assert problems(machine(gpus=["7.0"], torch="2.14.1+cu130", imports=imports)) == ["torch.architecture"]


@pytest.mark.parametrize(
    ("built", "gpu", "runs"),
    [
        ("sm_86", "8.9", True),
        ("sm_86", "8.0", False),
        ("sm_90", "12.0", False),
        ("compute_90", "12.0", True),
        ("sm_100a", "10.3", False),
        ("sm_120", "12.1", True),
    ],
)
def test_which_kernels_run_on_which_gpu(built, gpu, runs):
    assert runs_on([built], gpu) is runs


@pytest.mark.parametrize(("value", "severity"), [("", "warning"), ("4", "error"), ("[0,1]", "error")])
def test_cuda_visible_devices_that_hides_every_gpu(value, severity):
    host = {"variables": {"CUDA_VISIBLE_DEVICES": value}}
    facts = machine(gpus=["9.0"], torch="2.14.1+cu130", host=host, imports=torch_says(cuda_error="none"))
    assert severities(facts)["torch.gpus-hidden"] == severity


def test_a_login_node_with_the_drivers_library_and_no_gpu_is_no_fault():
    not_loaded = observed("failed", Driver(problem="not_loaded"))
    assert problems(machine(torch="2.14.1+cu130", host={"scheduler": "slurm"}, driver=not_loaded)) == []


@pytest.mark.parametrize(("container", "finding"), [(True, "driver.not-in-container"), (False, "driver.missing")])
def test_a_card_without_a_driver(container, finding):
    assert problems(machine(torch="2.14.1+cu130", host={"nvidia_cards": 1, "container": container})) == [finding]


def test_only_apex_needs_the_toolkits_minor_version():
    facts = machine(torch="2.9.1+cu128", toolkits=toolkit("12.4"))
    assert severities(facts, "deepspeed")["toolkit.ok"] == "ok"
    assert severities(facts, "megatron-deepspeed")["toolkit.mismatch"] == "error"


@pytest.mark.parametrize(
    ("shell", "command"),
    [
        ("sh", "export CUDA_HOME='/my cuda'"),
        ("csh", "setenv CUDA_HOME '/my cuda'"),
        ("cmd", 'set "CUDA_HOME=/my cuda"'),
    ],
)
def test_a_fitting_toolkit_is_named_in_the_users_shell(shell, command):
    toolkits = toolkit("11.8", others=[Toolkit(home="/my cuda", version="12.6")])
    findings = diagnose(machine(torch="2.9.1+cu128", toolkits=toolkits, host={"shell": shell}), "deepspeed")
    assert next(one for one in findings if one.id == "toolkit.mismatch").fixes[0].commands == [command]


@pytest.mark.parametrize(
    ("setting", "matches"),
    [
        ("ib", True),
        ("=ib0", True),
        ("=ib", False),
        ("eth0", False),
        ("^lo,ib", False),
        ("^=lo", True),
        ("eth,ib", True),
    ],
)
def test_nccl_socket_ifname(setting, matches):
    host = {"interfaces": ["ib0", "lo"], "variables": {"NCCL_SOCKET_IFNAME": setting}}
    assert ("nccl.no-interface" not in problems(machine(torch="2.14.1+cu130", host=host))) is matches


def test_an_older_nccl_that_still_imports():
    imports = torch_says(nccl_built_for="2.27.5", nccl_loaded="2.21.5", nccl_library="/opt/libnccl.so.2")
    assert problems(machine(torch="2.9.1+cu128", imports=imports)) == ["nccl.older"]


def test_apex_without_extensions_matters_only_to_megatron():
    facts = machine(torch="2.9.1+cu128", packages={"apex": "0.1"})
    assert severities(facts)["apex.python-only"] == "info"
    assert severities(facts, "megatron-deepspeed")["apex.python-only"] == "error"


def test_unknown_is_no_pass():
    facts = replace(machine(torch="2.13.0+cpu"), toolkits=observed("timed_out", detail="slow"))
    assert problems(facts) == ["unknown.toolkits"]
