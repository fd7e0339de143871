"""What a request yields, before any protocol gives it a shape."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..api.reply import FinishReason, Score
from ..model.grammar import Opening

if TYPE_CHECKING:
    from ..checking.head import Marked

State = NDArray[np.float32]


@dataclass(frozen=True)
class Extras:
    """What other protocols ask for beyond `/predict`'s parameters."""

    top_logprobs: int = 0  # alternatives kept beside each scored token
    prompt_logprobs: bool = False  # score the prompt too, for OpenAI's echo
    refuse_cut: bool = False  # the reply has no place for a flag, so an embed input that is too long is an error
    json_after: Opening | None = None
    checked_upstream: str | None = None  # in check mode, it writes the answers
    upstream_options: dict[str, Any] = field(default_factory=dict)  # for that one, or a fallback's caps, as in a chat
    warnings: tuple[str, ...] = ()  # for the reply, beside the plan's own


@dataclass(frozen=True)
class Ruling:
    """A decision as its caller gets it."""

    answer: str | None
    accepted: int
    confidence: float | None  # in the local answer; None where every candidate was cut off
    reason: str | None  # why there is no answer
    local_reason: str | None  # the same, before any fallback
    spans: list["Marked"]
    samples: int
    tokens_spent: int
    answered_by: str
    answer_id: str
    cut: bool  # the answer stops short, or there is none for that reason


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # what it adds to the text before it: a character that is split goes to the last of its tokens
    raw: bytes  # its own bytes
    special: bool
    logprob: float | None = None  # None unless asked for, and for a prompt's first token
    top: tuple["Token", ...] = ()  # the likeliest tokens at this place, best first


@dataclass
class Row:
    """One answer, or one embedded input."""

    text: str  # generated, or supplied as text
    prompt_ids: list[int]
    token_ids: list[int]  # generated, end token included; in embed mode, the answer's
    n_tokens: int
    finish_reason: FinishReason
    hidden: State  # [width], or with position all [tokens, width]
    hidden_by_layer: dict[int, State] = field(default_factory=dict)
    positions: list[int] = field(default_factory=list)  # of those tokens
    prompt_hidden: State | None = None
    logprobs: list[float] | None = None
    greedy: bool | None = None  # embed with logprobs: every scored token was the likeliest
    tokens: list[Token] = field(default_factory=list)  # filled for `details`, and for `logprobs` with Extras
    prompt_tokens: list[Token] = field(default_factory=list)  # filled for Extras.prompt_logprobs
    score: Score = None  # a verifier's
    scores_by_verifier: dict[str, Score] = field(default_factory=dict)
    token_scores: list[float] = field(default_factory=list)
    unfamiliar: int | None = None  # None unless a verifier knows its training states
    answer_start: int = 0  # the characters of its text that are reasoning
    token_ends: list[int] | None = None  # of a supplied answer, in characters
    is_scored: bool = True  # False where its verifier's recipe was not kept
    answer_id: str | None = None
    decision: Ruling | None = None

    @property
    def hit_cap(self) -> int:
        return int(self.finish_reason in ("length", "pruned"))

    @property
    def final_score(self) -> float | None:
        """None unless the answer is whole."""
        return self.score if isinstance(self.score, float) and not self.hit_cap else None

    @property
    def merit(self) -> tuple[bool, bool, float]:
        """A row that was cut off wins only among its like. Some row of each input is not pruned."""
        score = self.score if isinstance(self.score, float) else -np.inf
        return not self.hit_cap, self.finish_reason != "pruned", score


@dataclass(frozen=True)
class Delta:
    """One generated token of one row. A row's `text`s join to its `Row.text`."""

    index: int
    token: Token | None  # None only when the row ends with no token at all
    text: str  # what is now safe to show: empty while a character or a stop string may be incomplete
    row: Row | None = None  # set on the row's last delta
    score: float | None = None  # the running score after this token, if asked for


def best_rows(rows: list[Row], n: int) -> list[int | None]:
    """For each input, which of its `n` rows has the most merit."""
    merits = [row.merit for row in rows]
    return [
        (own := merits[first : first + n]).index(max(own)) if rows[first].is_scored else None
        for first in range(0, len(rows), n)
    ]
