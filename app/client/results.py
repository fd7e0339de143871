"""Replies as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api.options import AnyPosition
from ..api.reply import FinishReason, Score
from .connection import Body
from .vectors import as_matrix

States = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Result:
    """A `/predict` reply with arrays for lists of numbers: `n` rows per input, grouped by input."""

    hidden: States | list[States]  # with position all, a [tokens, width] array for each row
    n_tokens: NDArray[np.int64]
    hit_cap: NDArray[np.bool_]
    finish_reason: list[FinishReason]
    layer: int
    position: AnyPosition
    final_norm: bool
    dtype: str
    model: str
    fingerprint: str
    hidden_by_layer: dict[int, States | list[States]]
    generated: list[str] | None
    prompt_hidden: States | None
    prompt_token_ids: list[list[int]] | None
    token_ids: list[list[int]] | None
    logprobs: list[list[float]] | None
    greedy: list[bool] | None
    score: list[Score] | None
    best: list[int | None] | None
    warning: str | None
    positions: list[list[int]] | None
    unfamiliar: list[int] | None
    answer_start: list[int] | None
    token_ends: list[list[int]] | None
    answer: list[str | None] | None
    accepted: list[int] | None
    reason: list[str | None] | None
    spans: list[list[dict[str, Any]]] | None
    answered_by: list[str] | None
    answer_id: list[str] | None
    confidence: list[float | None] | None
    samples: list[int] | None
    tokens_spent: list[int] | None
    token_scores: list[list[float]] | None
    scores_by_verifier: dict[str, list[Score]] | None


def read_result(reply: Body) -> Result:
    def states(rows: Sequence[Any]) -> States | list[States]:
        return list(map(as_matrix, rows)) if "positions" in reply else as_matrix(rows)

    values: Body = {field.name: reply.get(field.name) for field in fields(Result)}
    values |= {
        "hidden": states(reply["hidden"]),
        "n_tokens": np.array(reply["n_tokens"], dtype=np.int64),
        "hit_cap": np.array(reply["hit_cap"], dtype=bool),
        "hidden_by_layer": {int(key): states(rows) for key, rows in (values["hidden_by_layer"] or {}).items()},
        "prompt_hidden": values["prompt_hidden"] and as_matrix(reply["prompt_hidden"]),
    }
    return Result(**values)
