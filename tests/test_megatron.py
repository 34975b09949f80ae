"""Megatron-DeepSpeed's command. Its source cannot be installed from a package, so a stand-in takes its place."""

import json
import struct

import pytest
from support import cli_json, wait_until
from training import resume, run, states
from trainwright.recipes.forecast.figures import work_out
from trainwright.recipes.forecast.machine import Machine
from trainwright.recipes.forecast.shapes import shape_of
from trainwright.recipes.megatron_command import unknown_flags
from trainwright.recipes.project import draft_project
from trainwright.recipes.stage_settings import stage_calls

# Those that megatron/arguments.py defines at commit 3aefafb, among others, and the two that DeepSpeed adds.
FLAGS = """num-layers hidden-size ffn-hidden-size num-attention-heads num-key-value-heads seq-length
max-position-embeddings micro-batch-size global-batch-size train-iters lr min-lr lr-decay-style lr-decay-iters
lr-warmup-iters weight-decay clip-grad adam-beta1 adam-beta2 init-method-std seed save load save-interval log-interval
eval-interval eval-iters data-path split data-cache-path data-impl tokenizer-type tokenizer-model vocab-file merge-file
fp16 bf16 checkpoint-activations tensor-model-parallel-size pipeline-model-parallel-size no-pipeline-parallel zero-stage
cpu-optimizer swiglu normalization use-rotary-position-embeddings disable-bias-linear
untie-embeddings-and-output-weights attention-dropout hidden-dropout tensorboard-dir wandb-project wandb-exp-name
wandb-save-dir exit-signal-handler deepspeed deepspeed_config""".split()  # noqa: SIM905
OWN_DATA = ("megatron.data_path=my-gpt2_text_document", "megatron.vocab_file=v.json", "megatron.merge_file=m.txt")


def call(gpus, *changes):
    machine = Machine(gpus=gpus, gpu_bytes=40 << 30, capability=(7, 0))
    return stage_calls(draft_project(".", preset="megatron-345m", changes=changes), "python", machine)["pretrain"]


def value(command, flag):
    return command[command.index(flag) + 1]


def test_one_gpu(tmp_path):
    command = call(1).command
    assert (value(command, "--nproc_per_node"), value(command, "--train-iters")) == ("1", "500000")
    assert value(command, "--data-path") == str(tmp_path / "output/tokenize/train")
    assert "--fp16" in command
    assert "--deepspeed" not in command
    assert shape_of(draft_project(".", preset="megatron-345m")).parameters == 354_871_296  # as Megatron prints it


def test_the_batch_sizes_agree_over_many_gpus():
    parallel = (
        "megatron.tensor_parallel=2",
        "megatron.pipeline_parallel=2",
        "pretrain.batch_size=256",
        "launch.zero=1",
    )
    settings, command = call(8, *parallel)
    config = settings["deepspeed"]
    assert config["train_micro_batch_size_per_gpu"] == int(value(command, "--micro-batch-size"))
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * 2 == 256
    assert (config["train_batch_size"], config["fp16"]["enabled"]) == (int(value(command, "--global-batch-size")), True)
    assert "--no-pipeline-parallel" not in command


def test_every_flag_is_one_that_megatron_defines():
    everything = ("model.architecture=llama", "model.kv_heads=4", "launch.zero=2", "launch.offload=optimizer")
    for command in (
        call(2, *everything, "report.wandb=w").command,
        call(1, *OWN_DATA, "launch.precision=bf16").command,
    ):
        own = command[next(index for index, word in enumerate(command) if word.endswith("pretrain_gpt.py")) :]
        assert {word[2:] for word in own if word.startswith("--")} <= set(FLAGS)


def test_a_flag_that_the_users_fork_lacks_is_found(tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/arguments.py").write_text("group.add_argument('--num-layers', type=int)")
    assert unknown_flags("pretrain_gpt.py", ["--num-layers", "2", "--deepspeed", "--swiglu"]) == ["--swiglu"]


STAND_IN = """
import os, signal, sys, time
from pathlib import Path
saved = Path(sys.argv[sys.argv.index("--save") + 1])
latest, is_first = saved / "latest_checkpointed_iteration.txt", os.environ["RANK"] == "0"
if latest.exists():
    sys.exit(is_first and not latest.write_text(sys.argv[sys.argv.index("--train-iters") + 1]))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(is_first and not latest.write_text("7")))
(saved / ("rank-" + os.environ["RANK"])).touch()
time.sleep(120)
"""


@pytest.mark.slow
def test_its_ranks_are_told_to_save_and_a_stop_is_not_taken_for_the_end(train_python, tmp_path):
    cli_json("init", ".", "--preset", "megatron-345m", "--set", "stages=pretrain", code=0)
    changes = (*OWN_DATA, "launch.processes=2", "launch.zero=1")
    (tmp_path / "Megatron-DeepSpeed").mkdir()
    (tmp_path / "Megatron-DeepSpeed/pretrain_gpt.py").write_text(STAND_IN)
    answer = run(train_python, *changes, options=("--force", "--detach"), code=0)
    wait_until(lambda: len(list(tmp_path.glob("output/pretrain/rank-*"))) == 2)
    assert states(cli_json("stop", answer["run"])) == {"pretrain": "stopped"}
    assert (tmp_path / "output/pretrain/latest_checkpointed_iteration.txt").read_text() == "7"
    assert states(resume(answer)) == {"pretrain": "succeeded"}
    assert json.loads((tmp_path / "output/pretrain/ds_config.json").read_text())["train_batch_size"] == 8


def test_ones_own_token_files_need_no_data_stage_and_are_the_corpus(tmp_path):
    (tmp_path / "my-gpt2_text_document.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QB", 1, 8))
    (tmp_path / "my-gpt2_text_document.bin").write_bytes(bytes(2000))
    figures = work_out(draft_project(".", preset="megatron-345m", changes=OWN_DATA), Machine(gpus=1))
    assert (figures.stages, figures.corpus.tokens) == (["pretrain"], 1000)
