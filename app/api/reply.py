"""The reply of `/predict`: the one table of its columns."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ..core.errors import Conflict
from .options import AnyPosition

FinishReason = Literal["eos_token", "stop_sequence", "length", "pruned"]
Vector = list[float] | str
Score = float | dict[str, float] | None  # a probe for classes gives each one's probability


class DoubtedSpan(BaseModel):
    """A stretch of a checked answer that is probably wrong or unsupported, in Unicode code points."""

    start: int
    end: int
    score: float = Field(description="The chance that it is right.")


class DecisionColumns(BaseModel):
    """Of answer and check mode, which have a row per input."""

    answer: list[str | None] | None = Field(None, description="answer mode: null abstains.")
    accepted: list[Literal[0, 1]] | None = Field(None, description="check mode: 0 flags the answer.")
    confidence: list[float | None] | None = Field(None, description="What accuracy sets a threshold on.")
    reason: list[str | None] | None = Field(
        None, description="Null, or why not: unsure, unfamiliar, cut_off, declined or withdrawn."
    )
    spans: list[list[DoubtedSpan]] | None = Field(None, description="check mode.")
    samples: list[int] | None = Field(None, description="answer mode: the candidates that were drawn.")
    tokens_spent: list[int] | None = Field(None, description="answer mode: generated in all of them.")
    answered_by: list[str] | None = Field(None, description="answer mode: local, or the fallback's name.")
    answer_id: list[str] | None = Field(None, description="Names the row in feedback and review.")


DECISION_COLUMNS = {
    "answer": ("answer", "confidence", "reason", "samples", "tokens_spent", "answered_by"),
    "check": ("accepted", "confidence", "reason", "spans"),
}


class PredictReply(DecisionColumns):
    """Lists are flat, with `n` rows per input, grouped by input."""

    generated: list[str] | None = Field(None, description="Absent in embed mode.")
    answer_start: list[int] | None = Field(None, description="Characters that are reasoning; absent if no row has any.")
    hidden: list[Vector | list[Vector]] = Field(description="With position all, a list of vectors for each row.")
    n_tokens: list[int] = Field(description="Generated tokens with the end token; in embed mode, tokens read.")
    hit_cap: list[Literal[0, 1]] = Field(description="1 where the answer, or the embedded input, was cut off.")
    layer: int
    normalized: Literal[False]
    finish_reason: list[FinishReason]
    position: AnyPosition
    final_norm: bool
    dtype: str
    model: str
    fingerprint: str = Field(description="Identifies the config, tokenizer and weights, whatever their name.")
    hidden_by_layer: dict[str, list[Vector | list[Vector]]] | None = Field(None, description="Keyed as asked.")
    positions: list[list[int]] | None = Field(None, description="With position all: each vector's token, from 0.")
    token_ends: list[list[int]] | None = Field(
        None, description="With position all and answers as text: the character at which each of their tokens ends."
    )
    prompt_hidden: list[Vector] | None = Field(None, description="One per input.")
    prompt_token_ids: list[list[int]] | None = None
    token_ids: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None
    greedy: list[bool] | None = Field(None, description="embed with logprobs: every scored token was the likeliest.")
    score: list[Score] | None = Field(None, description="For a row that was cut off, its running score or null.")
    scores_by_verifier: dict[str, list[Score]] | None = None
    token_scores: list[list[float]] | None = Field(None, description="After each token. The last is the row's score.")
    unfamiliar: list[Literal[0, 1]] | None = Field(None, description="1 for a state unlike the verifier's training.")
    best: list[int | None] | None = Field(None, description="For each input, its best row, counted from 0 to n - 1.")
    warning: str | None = None
    generated_text: str | None = Field(None, description="For a single string, as InferenceClient expects.")
    details: dict[str, Any] | None = None


def join_replies(replies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The reply to a whole request, from those to its parts. Every list has an entry per row or per input."""
    if any("answer_start" in reply for reply in replies):
        replies = [{"answer_start": [0] * len(reply["hit_cap"])} | reply for reply in replies]
    whole = dict(replies[0])
    if warnings := dict.fromkeys(reply["warning"] for reply in replies if "warning" in reply):
        whole["warning"] = " ".join(warnings)  # an input of a later part may be the cause
    for key, value in whole.items():
        if isinstance(value, list):
            whole[key] = [entry for reply in replies for entry in reply[key]]
        elif isinstance(value, dict):
            whole[key] = {name: [entry for reply in replies for entry in reply[key][name]] for name in value}
        elif key in ("fingerprint", "dtype") and any(reply[key] != value for reply in replies):
            raise Conflict(f"The served model's {key} changed between two parts of one request")
    return whole
