"""The arguments of Megatron-DeepSpeed's pretrain_gpt.py, as megatron/arguments.py has them at commit 3aefafb."""

import os
import re
from pathlib import Path
from typing import Any

from ..core.storage import read_if_there
from .forecast.memory import Setup
from .project import Project
from .stages.batches import REDUCE_BUCKET, deepspeed_config, inner_size
from .stages.run_megatron import DEEPSPEED_CONFIG
from .stages.vocabulary import MODEL_FILE

SCRIPT = "pretrain_gpt.py"
_EVALUATION_BATCHES = 10
_LOG_EVERY = 10

_Flags = dict[str, object]  # True for a flag with no value; False or None to leave it out


def script_path(project: Project) -> str:
    return os.path.join(project.path(project.config.megatron.source or "Megatron-DeepSpeed"), SCRIPT)


def learning_arguments(project: Project) -> list[str]:
    """Those that decide what is learned."""
    config, model, pretrain = project.config, project.config.model, project.config.pretrain
    is_gated = model.architecture != "gpt2"
    flags: _Flags = {
        "num-layers": model.layers,
        "hidden-size": model.hidden_size,
        "ffn-hidden-size": inner_size(model.architecture, model.hidden_size, model.intermediate_size),
        "num-attention-heads": model.heads,
        "num-key-value-heads": model.kv_heads or None,
        "seq-length": model.context,
        "max-position-embeddings": model.context,
        **dict.fromkeys(("swiglu", "use-rotary-position-embeddings", "disable-bias-linear"), is_gated),
        "untie-embeddings-and-output-weights": is_gated,
        **({"normalization": "rmsnorm", "attention-dropout": 0, "hidden-dropout": 0} if is_gated else {}),
        "init-method-std": model.init_std,
        "global-batch-size": pretrain.batch_size,
        "train-iters": config.steps,
        "lr": pretrain.learning_rate,
        "min-lr": pretrain.final_learning_rate,
        "lr-decay-style": "cosine",
        "lr-decay-iters": config.steps,
        "lr-warmup-iters": int(config.steps * pretrain.warmup),
        "weight-decay": pretrain.weight_decay,
        "clip-grad": pretrain.gradient_clip,
        "adam-beta1": 0.9,
        "adam-beta2": pretrain.beta2,
        "seed": pretrain.seed or 1234,  # it refuses 0
        "tensor-model-parallel-size": config.megatron.tensor_parallel,
        "pipeline-model-parallel-size": config.megatron.pipeline_parallel,
        **_data(project),
    }
    return _words(flags)


def _data(project: Project) -> _Flags:
    config, megatron, output = project.config, project.config.megatron, project.output
    vocabulary = project.path(megatron.vocab_file) or output / "tokenizer" / MODEL_FILE
    tokenizer: _Flags = {"tokenizer-type": "GPTSentencePieceTokenizer", "tokenizer-model": vocabulary}
    if megatron.merge_file:
        merges = project.path(megatron.merge_file)
        tokenizer = {"tokenizer-type": "GPT2BPETokenizer", "vocab-file": vocabulary, "merge-file": merges}
    elif not megatron.vocab_file and config.tokenizer.source and not config.tokenizer.source.endswith(".model"):
        tokenizer = {"tokenizer-type": "HFTokenizer", "tokenizer-model": output / "tokenizer"}
    held_out = max(1, round(1000 * config.data.validation))
    return {
        "data-path": project.path(megatron.data_path) or output / "tokenize" / "train",
        "data-impl": "mmap",
        "split": f"{1000 - held_out},{held_out},0",
        **tokenizer,
    }


def running_arguments(project: Project, setup: Setup, uses_deepspeed: bool) -> list[str]:
    config, folder = project.config, project.output / "pretrain"
    flags: _Flags = {
        "micro-batch-size": setup.micro_batch,
        setup.precision: setup.precision != "fp32",
        "checkpoint-activations": setup.recompute,
        "save": folder,
        "load": folder,
        "data-cache-path": folder / "index-cache",
        "save-interval": config.pretrain.checkpoint_every,
        "log-interval": _LOG_EVERY,
        "eval-interval": config.pretrain.evaluate_every or config.steps,
        "eval-iters": _EVALUATION_BATCHES,
        "exit-signal-handler": True,
        # Its wandb reports go through the TensorBoard writer.
        "tensorboard-dir": folder / "tensorboard" if config.report.tensorboard or config.report.wandb else None,
    }
    if config.report.wandb:
        name = project.config_path.parent.name
        flags |= {"wandb-project": config.report.wandb_project, "wandb-exp-name": name, "wandb-save-dir": folder}
    if uses_deepspeed:
        flags |= {
            "deepspeed": True,
            "deepspeed_config": folder / DEEPSPEED_CONFIG,
            "zero-stage": setup.zero,
            "no-pipeline-parallel": setup.pipeline_parallel == 1,
            "cpu-optimizer": setup.offload != "none",
        }
    return _words(flags)


def megatrons_deepspeed_config(project: Project, launch: dict[str, Any], setup: Setup) -> dict[str, Any]:
    sizes = {"batch": setup.batch, "micro_batch": setup.micro_batch, "replicas": setup.replicas}
    clip = project.config.pretrain.gradient_clip
    config = deepspeed_config(launch, setup.precision, **sizes, clip=clip, bucket=REDUCE_BUCKET)
    return {**config, "steps_per_print": _LOG_EVERY}


def _words(flags: _Flags) -> list[str]:
    given = ((name, value) for name, value in flags.items() if value is not None and value is not False)
    return [word for name, value in given for word in (f"--{name}", *([] if value is True else [str(value)]))]


def unknown_flags(script: str, arguments: list[str]) -> list[str]:
    """Those that this checkout's source names nowhere. Forks drop and rename them."""
    checkout = Path(script).parent
    defined = read_if_there(checkout / "megatron" / "arguments.py")
    if not defined:
        return []
    known = re.findall(r"""["'](--[\w-]+)["']""", defined + read_if_there(Path(script)))
    flags = (word.partition("=")[0] for word in arguments if word.startswith("--"))
    # DeepSpeed adds its own, and argparse takes the start of a flag for the flag.
    return [flag for flag in flags if not flag.startswith("--deep") and not any(one.startswith(flag) for one in known)]
