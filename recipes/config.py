"""The settings of a pipeline: trainwright.toml, as types. A setting that a file leaves out comes from its preset."""

from typing import Annotated

from msgspec import Meta, Struct

from ..core.errors import UserError

CONFIG_NAME = "trainwright.toml"
CONFIG_VERSION = 1

_Count = Annotated[int, Meta(ge=1)]


class Data(Struct, kw_only=True, frozen=True):
    files: Annotated[list[str], Meta(description="Text (a document a line) or JSONL. None: the built-in sample.")] = []
    text_field: Annotated[str, Meta(description="The key that holds the text in JSONL.")] = "text"
    encoding: Annotated[str, Meta(description="auto knows UTF-8, UTF-16, CP932 and EUC-JP.")] = "auto"
    max_characters: Annotated[_Count, Meta(description="Text beyond this is left out.")]


class Tokenizer(Struct, kw_only=True, frozen=True):
    vocab_size: Annotated[int, Meta(ge=1, description="At most; a small corpus gives fewer.")]


class Model(Struct, kw_only=True, frozen=True):
    layers: _Count
    hidden_size: _Count
    heads: _Count
    context: Annotated[int, Meta(ge=2, description="Tokens in a sequence.")]


class Pretrain(Struct, kw_only=True, frozen=True):
    steps: _Count
    batch_size: Annotated[_Count, Meta(description="Sequences in a step.")]
    learning_rate: Annotated[float, Meta(gt=0, le=10)]
    checkpoint_every: Annotated[_Count, Meta(description="Steps.")]
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0


class Generate(Struct, kw_only=True, frozen=True):
    prompts: Annotated[list[str], Meta(description="None: the first words of some of your documents.")] = []
    max_new_tokens: _Count = 60


class Config(Struct, kw_only=True, frozen=True):
    version: int = CONFIG_VERSION
    preset: str
    data: Data
    tokenizer: Tokenizer
    model: Model
    pretrain: Pretrain
    generate: Generate = Generate()


DEFAULT_PRESET = "tiny"
PRESETS = {
    "tiny": Config(
        preset="tiny",
        data=Data(max_characters=2_000_000),
        tokenizer=Tokenizer(vocab_size=4000),
        model=Model(layers=2, hidden_size=128, heads=4, context=64),
        pretrain=Pretrain(steps=300, batch_size=8, learning_rate=0.003, checkpoint_every=75),
    )
}
PRESET_SUMMARIES = {"tiny": "about a million parameters, under a minute on a CPU"}


def find_preset(name: str) -> Config:
    if name not in PRESETS:
        raise UserError(f"There is no preset called {name}. The presets are: {', '.join(PRESETS)}.")
    return PRESETS[name]
