"""OpenAI's protocol."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request

from ....api.schemas import PredictRequest, parse
from ....core.errors import InvalidInput, NotFound
from ....service.results import Extras
from ...foreign import as_inputs
from ...gateway import Exchange, gateway_of, json_route
from .answers import answer_models, in_answer_mode, is_answer_model
from .choices import ChatCompletion, Json, TextCompletion
from .requests import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from .tools import tool_parameters

if TYPE_CHECKING:
    from ....model.text import TextCodec
    from ....service import Call, Service

router = APIRouter(prefix="/v1", tags=["openai"])
_STARTED = int(time.time())


@json_route(router, "/completions", CompletionRequest, Json)
def completions(body: CompletionRequest, service: "Service") -> Exchange:
    """Continues texts or token ids, with no chat template."""
    if is_answer_model(body.model):
        return _answer(body, as_inputs(body.prompt), service, TextCompletion, "prompt")
    scored = body.logprobs is not None
    request = _generation(body, as_inputs(body.prompt), chat=False, max_new_tokens=body.max_tokens, logprobs=scored)
    extras = Extras(top_logprobs=body.logprobs or 0, prompt_logprobs=body.echo and scored)
    completion: Callable[[Call], TextCompletion] = partial(TextCompletion, body, service)
    return Exchange(request, lambda call: completion(call).reply(), completion, extras, "prompt")


@json_route(router, "/chat/completions", ChatRequest, Json)
def chat_completions(body: ChatRequest, service: "Service") -> Exchange:
    """Answers a conversation. Reasoning goes to reasoning_content and reasoning."""
    if is_answer_model(body.model):
        return _answer(body, body.messages, service, ChatCompletion, "messages")
    request = _generation(
        body,
        body.messages,
        max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.logprobs,
        chat_template_kwargs=_effort(body.reasoning_effort, service.text) | body.chat_template_kwargs,
        **tool_parameters(body, service.text),
    )
    completion: Callable[[Call], ChatCompletion] = partial(ChatCompletion, body, service)
    extras = Extras(top_logprobs=body.top_logprobs)
    return Exchange(request, lambda call: completion(call).reply(), completion, extras, "messages")


@json_route(router, "/embeddings", EmbeddingRequest, Json)
def embeddings(body: EmbeddingRequest, service: "Service") -> Exchange:
    """The raw last-token state of each text, never normalised. A text longer than the context is refused."""
    inputs = as_inputs(body.input)
    if body.dimensions and body.dimensions != service.width:
        raise InvalidInput(f"not supported; leave it out, or set it to {service.width}", "dimensions")
    if (body.model or "").startswith("text-embedding-") and not isinstance(inputs[0], str):
        cause = f"token ids for {body.model:.60} are OpenAI's, not this model's; send text"
        raise InvalidInput(f"{cause} (in LangChain, check_embedding_ctx_length=False)", "input")

    def reply(call: "Call") -> Json:
        native = call.reply(arrays=True)
        data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(native["hidden"])]
        for key in native.keys() & {"score", "unfamiliar", "token_scores"}:
            for item, value in zip(data, native[key], strict=True):
                item[key] = value
        for at, item in enumerate(data if body.verifiers else ()):
            item["scores_by_verifier"] = {name: scores[at] for name, scores in native["scores_by_verifier"].items()}
        tokens = sum(native["n_tokens"])
        return {
            "object": "list",
            "data": data,
            **{key: native[key] for key in ("model", "best", "warning") if key in native},
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    parameters = {
        "mode": "embed",
        "max_length": sys.maxsize,
        "encoding": body.encoding_format,
        **body.model_dump(include={"verifier", "verifiers", "token_scores", "add_special_tokens", "position"}),
    }
    request = parse(PredictRequest, {"inputs": inputs, "parameters": parameters})
    return Exchange(request, reply, extras=Extras(refuse_cut=True), inputs_name="input")


@router.get("/models")
def models(request: Request) -> Json:
    """The one model that is served, then the names that stand for answer mode."""
    gateway = gateway_of(request)
    names = [gateway.settings.model, *answer_models(gateway.require_service())]
    return {"object": "list", "data": list(map(_listed, names))}


@router.get("/models/{id:path}")
def model(id: str, request: Request) -> Json:
    """A model, by the id that the list gives."""
    gateway = gateway_of(request)
    service, served = gateway.require_service(), gateway.settings.model
    if id != served and id not in answer_models(service):
        raise NotFound(f"No model has the id {id!a:.80}; this server has {served}")
    return _listed(id)


def _listed(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "lasttoken"}


def _answer(body: GenerationRequest, inputs: list[Any], service: "Service", kind: type, inputs_name: str) -> Exchange:
    request, extras = in_answer_mode(body, inputs, service)
    completion = partial(kind, body.model_copy(update={"verifier": request.parameters.verifier}), service)
    return Exchange(request, lambda call: completion(call).reply(), completion, extras, inputs_name)


def _effort(effort: str | None, codec: "TextCodec") -> Json:
    """`reasoning_effort` as variables of the chat template."""
    if effort is None:
        return {}
    if codec.template_reads("reasoning_effort"):
        return {"reasoning_effort": effort}
    if effort != "none":
        raise InvalidInput("not supported by this model's chat template; leave it out", "reasoning_effort")
    return {"enable_thinking": False}


def _generation(body: GenerationRequest, inputs: list[Any], **parameters: Any) -> PredictRequest:
    return parse(
        PredictRequest, {"inputs": inputs, "parameters": body.parameters() | parameters, "stream": body.stream}
    )
