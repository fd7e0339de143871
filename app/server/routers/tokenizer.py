"""The remote tokenizer that lm-eval looks for."""

from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from ...core.errors import InvalidInput
from ...core.strict import Strict, Text
from ..gateway import gateway_of, json_route
from ..memory import room_for

if TYPE_CHECKING:
    from ...service import Service

MAX_TEXT_BYTES = 2**20
MAX_TOKENS = 2**19
_WORK_PER_BYTE = 256  # what a tokenizer takes while it reads a text

router = APIRouter(tags=["tokenizer"])


class TokenizeRequest(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "A cat sat."}]})

    prompt: Annotated[Text, Field(max_length=MAX_TEXT_BYTES)]
    add_special_tokens: bool = Field(True, description="Add the begin token, if the tokenizer does so.")


class DetokenizeRequest(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [49, 2644, 2643, 30]}]})

    tokens: list[Annotated[StrictInt, Field(ge=0)]] = Field(max_length=MAX_TOKENS, fail_fast=True)


class Tokenized(BaseModel):
    tokens: list[int]


class Detokenized(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None


@json_route(router, "/tokenize", TokenizeRequest, Tokenized)
def tokenize(body: TokenizeRequest, service: "Service") -> dict[str, Any]:
    """The ids of a text. The text of a special token becomes that token."""
    if (size := len(body.prompt.encode())) > MAX_TEXT_BYTES:
        raise InvalidInput(f"{size} bytes of UTF-8 are over the limit of {MAX_TEXT_BYTES}", "prompt")
    with room_for(size * _WORK_PER_BYTE, service.budget):
        return {"tokens": service.text.encode(body.prompt, add_special_tokens=body.add_special_tokens)}


@json_route(router, "/detokenize", DetokenizeRequest, Detokenized)
def detokenize(body: DetokenizeRequest, service: "Service") -> dict[str, Any]:
    """The text of ids, special tokens included."""
    return {"prompt": service.text.decode(body.tokens)}


@router.get("/tokenizer_info")
def tokenizer_info(request: Request) -> TokenizerInfo:
    """The special tokens and the chat template."""
    return TokenizerInfo(**gateway_of(request).require_service().tokenizer_info())
