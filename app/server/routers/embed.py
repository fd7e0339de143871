"""The feature-extraction protocol of huggingface_hub, whose reply is a bare array."""

import sys
from typing import TYPE_CHECKING, ClassVar

from fastapi import APIRouter
from pydantic import ConfigDict, Field

from ...api.request import PredictRequest
from ...core.strict import Neutral, Strict, parse
from ...service.results import Extras
from ..foreign import Texts, as_inputs
from ..gateway import Exchange, json_route

if TYPE_CHECKING:
    from ...service import Service

router = APIRouter(tags=["huggingface_hub"])


class EmbedRequest(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": ["A cat sat.", "A dog ran."]}]})
    neutral_values: ClassVar[Neutral] = {
        "normalize": [False],
        "truncation_direction": ["right", "Right"],
        "encoding_format": ["float"],
        "prompt_name": [],
        "dimensions": [],
        "parameters": [{}],
    }
    ignored: ClassVar[set[str]] = PredictRequest.ignored

    inputs: Texts
    truncate: bool = Field(False, description="Keep the first tokens of a text longer than the context.")


@json_route(router, "/embed", EmbedRequest, list[list[float]])
def embed(body: EmbedRequest, service: "Service") -> Exchange:
    """The raw last-token state of each text, one row each."""
    parameters = {"mode": "embed", "max_length": sys.maxsize}
    request = parse(PredictRequest, {"inputs": as_inputs(body.inputs), "parameters": parameters})
    return Exchange(
        request, lambda call: [row.hidden for row in call.rows()], extras=Extras(refuse_cut=not body.truncate)
    )
