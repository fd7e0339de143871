"""Which layers are on offer. They are numbered as transformers' `hidden_states`."""

from typing import Literal

BEFORE_NORM = -1  # the last layer before the final norm

Asked = list[int] | Literal["all"]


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


def offered_layers(inner: list[int], depth: int) -> list[int]:
    """In the order in which the model returns them."""
    return [depth, *(BEFORE_NORM if layer == depth else layer for layer in inner)]
