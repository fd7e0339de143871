"""The request of `/predict`."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from ..core.errors import InvalidInput
from ..core.strict import FilledText, JsonObject, Neutral, Seed, Strict
from .messages import Message
from .options import (
    Conditions,
    FallbackOptions,
    PickOptions,
    PromiseOptions,
    PruneOptions,
    ReplyOptions,
    ScoreOptions,
    StateOptions,
    SuppliedAnswers,
    TokenIds,
)

Mode = Literal["generate", "embed", "answer", "check"]
_SEED_STRIDE = 0x9E3779B97F4A7C15
# Every mode takes the other groups.
_ONLY_IN: dict[type[Strict], tuple[Mode, ...]] = {
    SuppliedAnswers: ("embed", "check"),
    PromiseOptions: ("answer", "check"),
    FallbackOptions: ("answer",),
    PruneOptions: ("generate", "answer"),
    PickOptions: ("generate",),
}


def _shape(value: Any) -> str | None:
    """Picks a union's member up front, so that an error speaks of one shape and not of all."""
    if isinstance(value, list):
        first = value[0] if value else None
        is_turn = isinstance(first, dict) and ("role" in first or first.keys() == {"content"})
        return "<messages>" if is_turn or isinstance(first, Message) else "<list>"
    return "<text>" if isinstance(value, str) else "<fields>" if isinstance(value, dict) else None


def _one_of(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=f"Input should be {expected}")


_Text = Annotated[FilledText, Tag("<text>")]
_Conversation = Annotated[list[Message], Field(fail_fast=True), Tag("<messages>")]
_Fields = Annotated[JsonObject, Field(min_length=1), Tag("<fields>")]
Input = Annotated[
    _Text | _Conversation | _Fields | Annotated[TokenIds, Tag("<list>")],
    _one_of("a string, a list of chat messages, an object of fields or a list of token ids"),
]


class Parameters(
    FallbackOptions, PromiseOptions, SuppliedAnswers, PickOptions, ScoreOptions, ReplyOptions, StateOptions, Conditions
):
    neutral_values: ClassVar[Neutral] = {
        "watermark": [False],
        "decoder_input_details": [False],
        "top_n_tokens": [0],
        "adapter_id": [],
        "num_beams": [1],
    }

    mode: Mode = Field(
        "generate",
        description="embed gives the state of a text; answer, an answer or an abstention; check judges given answers.",
    )
    seed: Seed | Annotated[list[Seed], Field(fail_fast=True)] | None = Field(
        None, description="One for the request, or one per input."
    )

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        for theirs, ours in (("stop_sequences", "stop"), ("grammar", "response_format")):  # InferenceClient's
            if (value := data.pop(theirs, None)) and data.get(ours):
                raise ValueError(f"{theirs} is another name for {ours}: give one of them")
            if value:
                data[ours] = value
        return data

    @model_validator(mode="after")
    def _fit_the_mode(self) -> Self:
        for group, modes in _ONLY_IN.items():
            for name, declared in () if self.mode in modes else group.model_fields.items():
                if getattr(self, name) != declared.default:
                    wanted = " or ".join(f'"{mode}"' for mode in modes)
                    raise ValueError(f'{name} needs "mode": {wanted}')
        if self.decides and not self.verifier:
            raise ValueError(f"{self.mode} mode needs a verifier")
        if self.mode == "check" and self.answers is None:
            raise ValueError("check mode needs answers, one for each input")
        if not self.verifier and (self.token_scores or self.prune):
            raise ValueError(f"{'prune' if self.prune else 'token_scores'} needs verifier, whose running head it uses")
        if self.prune_horizon and not self.prune:
            raise ValueError('prune_horizon needs "prune": true')
        if not self.generates and self.n > 1:
            raise ValueError(f"n must be 1 in {self.mode} mode, where each input has one state")
        return self

    @property
    def generates(self) -> bool:
        return self.mode in ("generate", "answer")

    @property
    def decides(self) -> bool:
        return self.mode in ("answer", "check")

    @property
    def drawn(self) -> int:
        """The answers that are generated for each input, of which `n` are returned."""
        return max(self.n, self.best_of)


class PredictRequest(Strict):
    ignored: ClassVar[set[str]] = {"model", "options"}  # the Hub's clients name a model, and how to wait for it
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"inputs": "What is the capital of France?", "parameters": {"max_new_tokens": 32}},
                {"inputs": ["A cat sat.", "A dog ran."], "parameters": {"mode": "embed", "layers": [1]}},
            ]
        }
    )

    inputs: Annotated[
        _Text | _Conversation | _Fields | Annotated[list[Input], Field(min_length=1, fail_fast=True), Tag("<list>")],
        _one_of("a string, an object or a list"),
    ] = Field(
        description="A string, a conversation, an object of fields for a verifier's recipe, or a list of any of these "
        "and of token-id lists."
    )
    parameters: Parameters = Parameters()
    stream: bool = Field(False, description="Send the answer as server-sent events.")
    priority: Literal["live", "bulk"] = Field("live", description="bulk work gives way to live requests.")

    @model_validator(mode="before")
    @classmethod
    def _a_model_names_no_mode(cls, data: Any) -> Any:
        model = data.get("model") if isinstance(data, dict) else None
        if isinstance(model, str) and model.strip().casefold().startswith(("answer:", "check:")):
            raise ValueError("model works so only under /v1: here, set mode, verifier and accuracy in parameters")
        return data

    @property
    def items(self) -> Sequence[Any]:
        """The inputs, one per group of `n` rows."""
        is_list = isinstance(self.inputs, list) and not isinstance(self.inputs[0], Message)
        return self.inputs if is_list else [self.inputs]  # type: ignore[return-value]

    def field_of(self, index: int) -> str:
        """What an error calls that input."""
        return f"inputs[{index}]" if self.items is self.inputs else "inputs"

    def seeds(self) -> list[int] | None:
        """One for each input. Also refuses a list of seeds or answers of another length."""
        for name in ("answers", "seed"):
            if isinstance(values := getattr(self.parameters, name), list) and len(values) != len(self.items):
                raise InvalidInput(f"{len(values)} given for {len(self.items)} inputs", f"parameters.{name}")
        return None if self.parameters.seed is None else input_seeds(self.parameters.seed, len(self.items))


def input_seeds(seed: int | list[int], count: int) -> list[int]:
    """One seed per input. The stride keeps requests with neighbouring seeds from sharing streams."""
    return seed if isinstance(seed, list) else [(seed + index * _SEED_STRIDE) % 2**64 for index in range(count)]
