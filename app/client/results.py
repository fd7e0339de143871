"""Replies as arrays."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from ..schemas import FinishReason, Position
from .connection import Body

States = NDArray[np.float32]


def decode_states(rows: Sequence[str]) -> States:
    """A reply's base64 vectors as one [rows, width] array."""
    return np.stack([np.frombuffer(base64.b64decode(row), dtype="<f4") for row in rows])


@dataclass(frozen=True, eq=False)
class Result:
    """A `/predict` reply with arrays for lists of numbers: `n` rows per input, grouped by input."""

    hidden: States
    n_tokens: NDArray[np.int64]
    hit_cap: NDArray[np.bool_]
    finish_reason: list[FinishReason]
    layer: int
    position: Position
    final_norm: bool
    dtype: str
    model: str
    fingerprint: str
    hidden_by_layer: dict[int, States]
    generated: list[str] | None
    prompt_hidden: States | None
    prompt_token_ids: list[list[int]] | None
    token_ids: list[list[int]] | None
    logprobs: list[list[float]] | None
    greedy: list[bool] | None
    score: list[float | None] | None
    best: list[int] | None
    warning: str | None


def read_result(reply: Body) -> Result:
    values: Body = {field.name: reply.get(field.name) for field in fields(Result)}
    values |= {
        "hidden": decode_states(reply["hidden"]),
        "n_tokens": np.array(reply["n_tokens"], dtype=np.int64),
        "hit_cap": np.array(reply["hit_cap"], dtype=bool),
        "hidden_by_layer": {int(key): decode_states(rows) for key, rows in (values["hidden_by_layer"] or {}).items()},
        "prompt_hidden": values["prompt_hidden"] and decode_states(reply["prompt_hidden"]),
    }
    return Result(**values)
