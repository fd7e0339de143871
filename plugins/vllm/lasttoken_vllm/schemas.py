"""The bodies of requests."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Span(Strict):
    """What is read from every token from `start` to the row's last."""

    start: NonNegativeInt
    mean: bool = False
    every: NonNegativeInt = 0
    projection: dict[int, str] = {}  # by layer, a [width, k] matrix of float32 in base64


class Reading(Strict):
    """A position counts a row's tokens from 0, through its prompt and on through its answer."""

    max_new_tokens: NonNegativeInt
    layers: list[int] = []
    positions: list[NonNegativeInt] = []  # inside the prompt
    final: bool = False
    text: bool = False  # the last token inside the answer's text; a few around a stop string come with it
    span: Span | None = None


class Ending(Strict):
    end_tokens: list[NonNegativeInt] = []
    stop: list[str] = []


class Wanted(Reading, Ending):
    """What the worker is told of a row."""

    name: str = ""
    min_tokens: NonNegativeInt = 0

    @property
    def layers_read(self) -> set[int]:
        return {*self.layers, *(self.span.projection if self.span else ())}


class Sampling(Ending):
    options: dict[str, Any] = {}  # of vLLM's SamplingParams
    logit_bias: dict[int, float] = {}
    grammar: str | None = None  # llguidance's Lark


class Prompt(Reading):
    tokens: list[NonNegativeInt] = Field(min_length=1)
    seeds: list[int | None] = Field(min_length=1)  # one for each answer
    sampling: NonNegativeInt  # an index into the request's
    projection: NonNegativeInt | None = None  # likewise, for its span
    logprobs_from: int | None = Field(None, ge=1)
    top_logprobs: NonNegativeInt = 0


class Body(Strict):
    instance: str  # the start of vLLM that the caller has checked
    name: str  # unique
    prompts: list[Prompt] = Field(min_length=1)
    samplings: list[Sampling]
    projections: list[dict[int, str]] = []
    bulk: bool = False
    streamed: bool = True
    cache_salt: str | None = None


class Shape(Strict):
    shape: list[Any]
    instance: str


class Pruning(Strict):
    name: str  # of a request
    rows: list[NonNegativeInt]


def row_name(request: str, row: int) -> str:
    return f"{request}-{row}"
