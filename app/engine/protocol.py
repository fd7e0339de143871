"""All that a caller knows of an engine: a frozen request goes in, and frozen events come out.

A position counts a row's tokens from 0, through its prompt and on through its answer.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.errors import LasttokenError, StepFailed
from .sampling import Sampling

logger = logging.getLogger(__name__)

# Layers are numbered as transformers' `hidden_states`. This one is the last layer before the final norm.
BEFORE_NORM = -1

Floats = NDArray[np.float32]
ByLayer = Mapping[int, Floats]
EndReason = Literal["eos_token", "stop_sequence", "length", "pruned"]


@dataclass(frozen=True, eq=False)
class Span:
    """What is read from every token from `start` to the row's last, its end token included."""

    start: int
    mean: bool = False  # of each wanted layer
    every: int = 0  # keep the states of the k-th, 2k-th, ... of these tokens, and of the last
    # A token's reading is the sum, over these layers, of its state times a [width, k] matrix.
    projection: ByLayer = field(default_factory=dict)


@dataclass(frozen=True)
class Wanted:
    """States are kept for each of `layers` at each wanted position, and nowhere else."""

    layers: tuple[int, ...] = ()
    positions: frozenset[int] = frozenset()  # inside the prompt
    final: bool = False  # the last token, wherever the answer ends
    text: bool = False  # the last token inside the answer's text
    span: Span | None = None
    logprobs_from: int | None = None  # the first position to score; at least 1
    top_logprobs: int = 0


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    wanted: Wanted = Wanted()
    seed: int | None = None  # each of its answers draws from a stream of its own


@dataclass(frozen=True, eq=False)
class Request:
    """Rows that succeed or fail together. Answer j to prompt i is row i * n + j."""

    prompts: tuple[Prompt, ...]
    n: int = 1
    bulk: bool = False
    streamed: bool = True  # if not, an engine may gather a row's tokens before it tells of them


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class NewToken:
    row: int
    id: int
    text: str  # what is now safe to show: empty while a character or a stop string may be incomplete
    logprob: TokenLogprob | None = None
    last: bool = False  # the row stops here, and its end follows


@dataclass(frozen=True, slots=True, eq=False)
class Readings:
    """The next tokens of a row's span under its projection, each once and in order. They trail the tokens by a step."""

    row: int
    values: Floats  # [tokens, k]


@dataclass(frozen=True, slots=True, eq=False)
class RowEnd:
    row: int
    reason: EndReason
    text: str  # the whole answer; the texts of its tokens join to the start of it
    text_position: int  # the last token wholly inside that text, or else the last of the prompt
    states: Mapping[int, ByLayer]  # by position
    mean: ByLayer | None = None  # None too for a span with no token
    prompt_logprobs: Sequence[TokenLogprob] = ()  # from `logprobs_from` on


@dataclass(frozen=True, slots=True)
class Failure:
    """The request's last event. Cancelling one gives this too."""

    error: LasttokenError


Event = NewToken | Readings | RowEnd | Failure
# Called on a thread of the engine, one call at a time for a request, so it must be quick.
# If it raises, the request ends, and it is called once more, with a `Failure`.
Listener = Callable[[Sequence[Event]], None]


def listener_failure(listener: Listener, events: Sequence[Event]) -> Failure | None:
    """Tells the listener. Returns what to tell it next, if it has raised."""
    try:
        listener(events)
    except LasttokenError as error:
        return Failure(error)
    except Exception as error:
        logger.exception("A listener failed")
        return Failure(StepFailed(f"The model's output could not be read: {type(error).__name__}: {error}"))
    return None


@dataclass(frozen=True)
class EngineFacts:
    """What the model is, and how it is run."""

    device: str
    dtype: str  # with whatever else an engine rounds as it serves, as in bfloat16+fp8-kv
    runner: str
    runner_reason: str
    kernels: str
    depth: int
    width: int
    has_final_norm: bool
    context: int  # the model's, or the KV store's size if that is smaller
    max_batch_tokens: int
    layers: frozenset[int] | None = None  # those whose states it can give, if not all
    layers_reason: str = "this model has no single vector for each token there"  # why it lacks the others


@dataclass
class EngineStats:
    open_requests: int = 0
    waiting: int = 0
    running: int = 0
    kv_used_tokens: int = 0
    kv_capacity_tokens: int = 0
    steps: int = 0
    batch_rows: int = 0
    computed_tokens: int = 0
    wasted_draft_tokens: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class Engine(Protocol):
    """Every method may be called from any thread, a listener's included, and none but `close` waits for the model."""

    @property
    def facts(self) -> EngineFacts: ...

    def submit(self, request: Request, listener: Listener) -> None:
        """The listener then hears a `RowEnd` for every row, or a `Failure`."""

    def cancel(self, request: Request) -> None:
        """Does nothing to a request that has ended."""

    def prune(self, request: Request, rows: Collection[int]) -> None:
        """Ends these rows where they are, with their states. A row with no token yet, or its last, is left alone."""

    def stats(self) -> EngineStats: ...

    def check_health(self) -> None:
        """Raises `Unavailable`, with the cause, while requests cannot be served."""

    def clear_prefix_cache(self) -> None:
        """Takes effect before anything submitted after it."""

    def close(self) -> None: ...
