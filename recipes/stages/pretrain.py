"""Pretrain a Llama-style model from scratch with transformers' Trainer, in one process."""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

# Given several GPUs, one process would spread over them all and multiply the batch size.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import numpy
import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    logging,
    set_seed,
)

from ...core.errors import UserError
from .encode import TOKENS_FILE
from .train_tokenizer import load_tokenizer

METRICS_VERSION = 1
_COMPLETE = "complete"  # written last, so that a checkpoint cut short is never resumed from
_LOG_LINES = 30
_MOST_METRICS = 10_000


class _Sequences:
    def __init__(self, path: Path, context: int) -> None:
        self.tokens = numpy.memmap(path, dtype=numpy.int32, mode="r")
        self._context = context

    def __len__(self) -> int:
        return len(self.tokens) // self._context

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids = torch.tensor(self.tokens[index * self._context : (index + 1) * self._context], dtype=torch.long)
        return {"input_ids": ids, "labels": ids}


class _Reporter(TrainerCallback):
    """Writes the metrics stream and the log, marks whole checkpoints, and saves one when told to stop."""

    def __init__(self, tokens_per_step: int) -> None:
        self.stopping = False
        self._tokens_per_step = tokens_per_step
        self._start = (0, 0.0)
        self._next_line = 0
        signal.signal(signal.SIGTERM, self._on_terminate)

    def _on_terminate(self, _number: int, _frame: object) -> None:
        self.stopping = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start = (state.global_step, time.monotonic())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        last = self.stopping or state.global_step >= state.max_steps
        if last:
            control.should_log = control.should_save = control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        step, loss = state.global_step, float(logs["loss"])
        speed = (step - self._start[0]) * self._tokens_per_step / max(time.monotonic() - self._start[1], 1e-6)
        if path := os.environ.get("TRAINWRIGHT_METRICS"):
            metric = {
                "version": METRICS_VERSION,
                "time": time.time(),
                "first": self._next_line == 0,
                "step": step,
                "total_steps": state.max_steps,
                "loss": loss if math.isfinite(loss) else str(loss),
                "tokens_per_second": round(speed, 1),
            }
            with open(path, "a", encoding="ascii") as file:
                file.write(json.dumps(metric) + "\n")
        if step >= self._next_line or step == state.max_steps:
            interval = max(1, min(100, state.max_steps // _LOG_LINES))
            self._next_line = (step // interval + 1) * interval
            print(f"step {step}/{state.max_steps}  loss {loss:.4f}  {speed:,.0f} tokens/s")
        if not math.isfinite(loss):
            raise UserError(f"The loss became {loss} at step {step}. Lower learning_rate in the config.")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name = f"checkpoint-{state.global_step}"
        (Path(args.output_dir) / name / _COMPLETE).touch()
        print(f"Saved {name}")


def run(settings: dict[str, Any], folder: Path, output: Path) -> None:
    logging.disable_progress_bar()
    set_seed(settings["seed"])
    context, steps = settings["context"], settings["steps"]
    sequences = _Sequences(output / "tokenize" / TOKENS_FILE, context)
    if not len(sequences):
        raise UserError(
            f"The data gives only {len(sequences.tokens)} tokens, and one sequence takes {context}. Add text."
        )
    batch_size = min(settings["batch_size"], len(sequences))
    model = LlamaForCausalLM(_model_config(settings, load_tokenizer(output / "tokenizer")))
    on_gpu = torch.cuda.is_available()
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        learning_rate=settings["learning_rate"],
        lr_scheduler_type="cosine",
        warmup_steps=steps // 20,
        logging_steps=max(1, steps // _MOST_METRICS),
        logging_nan_inf_filter=False,
        save_steps=settings["checkpoint_every"],
        seed=settings["seed"],
        use_cpu=not on_gpu,
        dataloader_drop_last=True,
        dataloader_pin_memory=on_gpu,
        disable_tqdm=True,
        report_to=[],
    )
    reporter = _Reporter(batch_size * context)
    trainer = Trainer(model=model, args=arguments, train_dataset=sequences, callbacks=[reporter])
    trainer.remove_callback(PrinterCallback)
    print(f"Training {model.num_parameters():,} parameters on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}.")
    checkpoint = _newest_checkpoint(folder)
    if checkpoint:
        print(f"Going on from {checkpoint.name}")
    if checkpoint and checkpoint.name == f"checkpoint-{steps}":
        model = LlamaForCausalLM.from_pretrained(checkpoint)  # Trainer would take one step too many
    else:
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    if reporter.stopping:
        sys.exit(128 + signal.SIGTERM)
    model.save_pretrained(folder / "model")
    for file in (output / "tokenizer").glob("tokenizer*"):
        shutil.copy(file, folder / "model")
    print(f"The model is in {folder / 'model'}")


def _model_config(settings: dict[str, Any], tokenizer: Any) -> Any:
    return LlamaConfig(
        vocab_size=tokenizer.get_piece_size(),
        hidden_size=settings["hidden_size"],
        intermediate_size=3 * settings["hidden_size"],
        num_hidden_layers=settings["layers"],
        num_attention_heads=settings["heads"],
        max_position_embeddings=settings["context"],
        bos_token_id=tokenizer.bos_id(),
        eos_token_id=tokenizer.eos_id(),
    )


def _newest_checkpoint(folder: Path) -> Path | None:
    whole = [marker.parent for marker in folder.glob(f"checkpoint-*/{_COMPLETE}")]
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
