"""lasttoken's own route, which is also the text-generation protocol of huggingface_hub."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Response

from ...api import tensor_reply
from ...api.reply import PredictReply
from ...api.request import PredictRequest
from ...core.errors import InvalidInput
from ...service.results import Delta
from ..gateway import Exchange, Stream, json_route

if TYPE_CHECKING:
    from ...service import Call, Service

router = APIRouter(tags=["predict"])


@json_route(router, "/", PredictRequest, PredictReply)
@json_route(router, "/predict", PredictRequest, PredictReply)
def predict(body: PredictRequest, service: "Service") -> Exchange:
    """Answers with their last-token states and cap flags or, in embed mode, the states of given texts."""
    if body.stream and body.parameters.mode == "embed":
        raise InvalidInput("embed mode generates nothing to stream", "stream")
    if body.stream and body.parameters.decides:
        raise InvalidInput(f"{body.parameters.mode} mode decides at the end, so it has no tokens to stream", "stream")
    if body.parameters.encoding == "safetensors":
        return Exchange(
            body, lambda call: Response(tensor_reply.pack(_reply(call)), media_type=tensor_reply.MEDIA_TYPE)
        )
    return Exchange(body, _reply, partial(_TokenStream, len(body.items) * body.parameters.n))


def _reply(call: "Call") -> dict[str, Any]:
    return call.reply(arrays=True)


class _TokenStream(Stream):
    """One event per token. The last one also holds every key of the plain reply."""

    def __init__(self, rows: int, call: "Call") -> None:
        self._open_rows = rows
        self._call = call
        self._last: dict[str, Any] = {}

    def events(self, delta: Delta) -> Iterator[dict[str, Any]]:
        token = delta.token
        self._last = {
            "index": delta.index,
            "token": {
                "id": token and token.id,
                "text": delta.text,
                "logprob": token and token.logprob,
                # Clients hide special tokens, and would lose the text that an end token releases.
                "special": not delta.text and (token is None or token.special),
            },
            "generated_text": None,
            "details": None,
        }
        if delta.score is not None:
            self._last["token_score"] = delta.score
        self._open_rows -= delta.row is not None
        if self._open_rows:
            yield self._last

    def closing_events(self) -> Iterator[dict[str, Any]]:
        yield self._last | _reply(self._call)
