"""Train a SentencePiece tokenizer, and save it in a form that AutoTokenizer loads too."""

from __future__ import annotations

import io
import itertools
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, Iterator

import sentencepiece

from .prepare import prepared_documents

MODEL_FILE = "tokenizer.model"
_RESERVED = 3 + 256  # <unk>, <s>, </s> and one piece for each byte
_SENTENCE_CHARACTERS = 1000  # SentencePiece drops a sentence over 4,192 bytes
_LOWEST_COVERAGE = 0.98  # that SentencePiece accepts
_DOCUMENTS_TO_COMPARE = 500


def load_tokenizer(folder: Path) -> Any:
    # By content: SentencePiece's own file handling trips over some paths.
    return sentencepiece.SentencePieceProcessor(model_proto=(folder / MODEL_FILE).read_bytes())


def run(settings: dict[str, Any], folder: Path, output: Path) -> None:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_sentences(output),
        model_writer=model,
        model_type="unigram",
        vocab_size=settings["vocab_size"],
        hard_vocab_limit=False,
        character_coverage=_coverage(output, settings["vocab_size"]),
        byte_fallback=True,
        # The default normalizer destroys newlines and indentation.
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=min(16, os.cpu_count() or 1),
        minloglevel=2,
    )
    (folder / MODEL_FILE).write_bytes(model.getvalue())
    tokenizer = load_tokenizer(folder)
    print(f"Trained a vocabulary of {tokenizer.get_piece_size():,} pieces.")
    _save_for_transformers(tokenizer, folder, output)


def _sentences(output: Path) -> Iterator[str]:
    for document in prepared_documents(output):
        for line in document.split("\n"):
            for start in range(0, len(line), _SENTENCE_CHARACTERS):
                yield line[start : start + _SENTENCE_CHARACTERS]


def _coverage(output: Path, vocab_size: int) -> float:
    """Give single characters at most 60% of the vocabulary. Rarer ones are spelled in bytes."""
    counts = Counter(itertools.chain.from_iterable(_sentences(output)))
    common = counts.most_common(max(1, int(0.6 * (vocab_size - _RESERVED))))
    return max(_LOWEST_COVERAGE, sum(count for _, count in common) / sum(counts.values()))


def _save_for_transformers(source: Any, folder: Path, output: Path) -> None:
    """Written with tokenizers alone, since transformers' own converters differ by version and change the ids."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    pieces = [(source.id_to_piece(index), source.get_score(index)) for index in range(source.get_piece_size())]
    converted = Tokenizer(models.Unigram(pieces, source.unk_id(), byte_fallback=True))
    converted.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    converted.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(content=" ", left=1)]
    )
    (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    config_text = json.dumps({**config, "model_input_names": ["input_ids", "attention_mask"]}, indent=1)
    (folder / "tokenizer_config.json").write_text(config_text, encoding="utf-8")
    sample = list(itertools.islice(prepared_documents(output), _DOCUMENTS_TO_COMPARE))
    same = sum(converted.encode(text).ids == source.encode(text) for text in sample)
    print(f"Its copy for AutoTokenizer gives the same ids on {same} of {len(sample)} documents.")
