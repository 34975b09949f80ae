"""What people train with, and what each choice needs."""

from msgspec import Struct

from ..core.facts import Python


class Stack(Struct, kw_only=True, frozen=True):
    name: str
    title: str
    modules: tuple[str, ...]  # that must import
    compiles: bool = False  # whether it builds CUDA code, and so needs a toolkit


_HUGGING_FACE = ("torch", "transformers", "accelerate", "sentencepiece")

STACKS = {
    stack.name: stack
    for stack in (
        Stack(name="transformers", title="transformers", modules=_HUGGING_FACE),
        Stack(
            name="deepspeed", title="transformers with DeepSpeed", modules=(*_HUGGING_FACE, "deepspeed"), compiles=True
        ),
        Stack(
            name="megatron-deepspeed",
            title="Megatron-DeepSpeed",
            modules=("torch", "transformers", "sentencepiece", "deepspeed", "apex"),
            compiles=True,
        ),
        Stack(name="horovod", title="Horovod", modules=("torch", "horovod"), compiles=True),
        Stack(name="torch", title="plain PyTorch", modules=("torch",)),
    )
}
DEFAULT_STACK = STACKS["transformers"]


def infer_stack(python: Python | None) -> Stack:
    """The stack that the installed packages point to."""
    installed = python.modules.keys() if python else set()
    if {"megatron", "deepspeed"} <= installed:
        return STACKS["megatron-deepspeed"]
    name = next((name for name in ("deepspeed", "horovod", "transformers", "torch") if name in installed), None)
    return STACKS[name] if name else DEFAULT_STACK
