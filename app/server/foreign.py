"""What requests in other people's protocols have in common."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from ..api.options import TokenIds
from ..core.strict import FilledText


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
