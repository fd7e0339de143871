"""Which layers are on offer. They are numbered as transformers' `hidden_states`."""

from collections.abc import Iterable
from typing import Literal

BEFORE_NORM = -1  # the last layer before the final norm

Asked = list[int] | Literal["all"]

# They never give the last layer's output, and on several ranks their inner states are each rank's part of a sum.
_PARTIAL_STATES = {"DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "Dots3NoteForCausalLM"}


def parse_layers(text: str) -> Asked:
    return "all" if text == "all" else [int(part) for part in text.split(",")]


def inner_layers(asked: Asked, depth: int) -> list[int]:
    """The states that the model must return beside its output. Here `depth` is the one before the final norm."""
    if asked == "all":
        return list(range(depth + 1))
    for layer in asked:
        if not -depth - 1 <= layer <= depth:
            raise ValueError(f"--layers: {layer} is outside this model's {-depth - 1} to {depth}")
    return sorted({layer % (depth + 1) for layer in asked} | {depth}) if asked else []


def check_inner_states(architectures: Iterable[str], kind: type, has_inner_states: bool) -> None:
    """From the model's class, so before its weights load."""
    if not has_inner_states:
        raise ValueError(f"--layers: vLLM's {kind.__name__} returns only its last layer; leave --layers out")
    if partial := _PARTIAL_STATES.intersection([*architectures, *(base.__name__ for base in kind.__mro__)]):
        raise ValueError(f"--layers: the inner states of vLLM's {min(partial)} are not its layers'; leave --layers out")


def offered_layers(inner: list[int], depth: int) -> list[int]:
    """In the order in which the model returns them."""
    return [depth, *(BEFORE_NORM if layer == depth else layer for layer in inner)]
