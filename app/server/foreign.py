"""What requests in other people's protocols have in common."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import Discriminator, Field, Tag, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from ..schemas import FilledText, Strict, TokenIds


def _shape(value: Any) -> str | None:
    if not isinstance(value, list):
        return "<text>" if isinstance(value, str) else None
    first = value[0] if value else ""
    return "<texts>" if isinstance(first, str) else "<id lists>" if isinstance(first, list) else "<ids>"


Texts = Annotated[
    Annotated[FilledText, Tag("<text>")]
    | Annotated[list[FilledText], Field(min_length=1, fail_fast=True), Tag("<texts>")]
    | Annotated[TokenIds, Tag("<ids>")]
    | Annotated[list[TokenIds], Field(fail_fast=True), Tag("<id lists>")],
    Discriminator(
        _shape,
        custom_error_type="shape",
        custom_error_message="Input should be a string, a list of token ids, or a list of either",
    ),
]


def as_inputs(texts: Texts) -> list[Any]:
    return [texts] if _shape(texts) in ("<text>", "<ids>") else list(texts)


class ForeignRequest(Strict):
    """An option that cannot be honoured passes only as null or at a value that asks for nothing."""

    neutral_values: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in cls.neutral_values.items():
            if data.get(name) not in (None, *neutral):
                hint = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                refusal = PydanticCustomError("unsupported", f"not supported; leave it out{hint}")
                raise ValidationError.from_exception_data(
                    name, [{"type": refusal, "loc": (name,), "input": data[name]}]
                )
        return {name: value for name, value in data.items() if name not in cls.neutral_values}
