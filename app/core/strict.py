"""Strict parsing of what users send and set, with errors that name the field."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from .errors import InvalidInput

_Model = TypeVar("_Model", bound=BaseModel)
_SHOWN_ERRORS = 5
_MAX_FIELDS = 1024  # each unknown one is an error that takes a kilobyte; lists fail fast for the same reason


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Text holds a lone surrogate at character {error.start}") from None
    return text


def _plain_json(value: Any) -> Any:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError):
        raise ValueError("Input should be JSON, with no NaN, infinity or lone surrogate") from None
    return value


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Text = Annotated[str, AfterValidator(_encodable)]
FilledText = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_not_boolean)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_plain_json)]
Neutral = dict[str, list[Any]]


class Strict(BaseModel):
    """Unknown keys are errors, unless they are null. Null means the default."""

    model_config = ConfigDict(extra="forbid")

    neutral_values: ClassVar[Neutral] = {}
    """Other servers' options that cannot be honoured, with the values at which they ask for nothing."""
    ignored: ClassVar[set[str]] = set()
    """Labels and hints, which ask nothing of the model at any value."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"{len(data)} fields are over the limit of {_MAX_FIELDS}")
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.ignored:
                continue
            if (neutral := cls.neutral_values.get(name)) is None:
                kept[name] = value
            elif value not in neutral:
                hint = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                kind = PydanticCustomError("unsupported", f"not supported; leave it out{hint}")
                raise ValidationError.from_exception_data(name, [{"type": kind, "loc": (name,), "input": value}])
        return cls.respelt(kept)

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The place to turn other clients' spellings into this model's."""
        return data


def refusal(errors: Sequence[Mapping[str, Any]]) -> InvalidInput:
    """One line that names each bad field. The error's own field is the first."""
    (field, message), *others = map(_named, errors[:_SHOWN_ERRORS])
    return InvalidInput("; ".join([message, *map(": ".join, others)]), field)


def describe(errors: Sequence[Mapping[str, Any]]) -> str:
    return str(refusal(errors))


def _named(error: Mapping[str, Any]) -> tuple[str, str]:
    parts = [part for part in error["loc"] if not str(part).startswith(("<", "function-", "list[", "[key]"))]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    message = "unknown field" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    if error["type"] in ("literal_error", "string_unicode"):
        message += f", got {error['input']!a:.60}"
    return field[:200] or "body", message


def parse(model: type[_Model], data: Any) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise refusal(error.errors()) from None
