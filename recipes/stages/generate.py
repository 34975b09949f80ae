"""Let the trained model continue a few prompts."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM, logging, set_seed

from .prepare import prepared_documents
from .train_tokenizer import load_tokenizer

_DEFAULT_PROMPTS = 4
_PROMPT_TOKENS = 4


def run(settings: dict[str, Any], folder: Path, output: Path) -> None:
    logging.disable_progress_bar()
    set_seed(0)
    tokenizer = load_tokenizer(output / "pretrain" / "model")
    model = LlamaForCausalLM.from_pretrained(output / "pretrain" / "model")
    context = model.config.max_position_embeddings
    samples = []
    for prompt in [tokenizer.encode(text) for text in settings["prompts"]] or _openings(tokenizer, output):
        ids = torch.tensor([[tokenizer.bos_id(), *prompt][-(context - 1) :]])
        written = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(settings["max_new_tokens"], context - ids.shape[1]),
            do_sample=True,
            temperature=0.7,
            top_k=20,
            pad_token_id=tokenizer.eos_id(),
        )
        # A young model may spell half a character in bytes.
        samples.append(tokenizer.decode(prompt + written[0, ids.shape[1] :].tolist()).replace("\ufffd", ""))
        print(samples[-1])
    (folder / "samples.txt").write_text("\n".join(samples) + "\n", encoding="utf-8")


def _openings(tokenizer: Any, output: Path) -> list[list[int]]:
    documents = itertools.islice(prepared_documents(output), 1000)
    distinct = dict.fromkeys(tuple(tokenizer.encode(text[:200])[:_PROMPT_TOKENS]) for text in documents)
    return [list(opening) for opening in itertools.islice(distinct, _DEFAULT_PROMPTS)]
