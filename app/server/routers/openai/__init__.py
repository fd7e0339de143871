"""OpenAI's protocol."""

import sys
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request

from ....api.request import PredictRequest
from ....core.errors import InvalidInput, NotFound
from ....core.strict import parse
from ....service.results import Extras
from ...foreign import as_inputs
from ...gateway import Exchange, gateway_of, json_route, renaming
from .choices import ChatCompletion, Json, TextCompletion
from .decisions import MODEL_NAMES, deciding_models, decision_request, read_model
from .requests import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from .response_reply import ResponseReply
from .response_request import CHAT_NAMES, ResponseRequest
from .tools import strict_opening, tool_parameters

if TYPE_CHECKING:
    from ....model.text import TextCodec
    from ....service import Call, Service

router = APIRouter(prefix="/v1", tags=["openai"])
_TOKEN_TEXT_BYTES = 32
_STARTED = int(time.time())


@json_route(router, "/completions", CompletionRequest, Json)
def completions(body: CompletionRequest, service: "Service") -> Exchange:
    """Continues texts or token ids, with no chat template."""
    inputs, completion = as_inputs(body.prompt), partial(TextCompletion, body, service)
    if model := read_model(body.model, service):
        request, extras = decision_request(model, body, inputs, service)
    else:
        scored = body.logprobs is not None
        request = _generation(body, inputs, chat=False, max_new_tokens=body.max_tokens, logprobs=scored)
        extras = Extras(top_logprobs=body.logprobs or 0, prompt_logprobs=body.echo and scored)
    names = {"inputs": "prompt"} | (MODEL_NAMES if model else {})
    # Each row of a plain reply holds a copy of its prompt.
    copies = body.n * (body.echo and not body.stream)
    echoed = copies * sum(len(each) * (4 if isinstance(each, str) else _TOKEN_TEXT_BYTES) for each in inputs)
    return Exchange(request, lambda call: completion(call).reply(), completion, extras, names, echoed)


@json_route(router, "/chat/completions", ChatRequest, Json)
def chat_completions(body: ChatRequest, service: "Service") -> Exchange:
    """Answers a conversation. Reasoning goes to reasoning_content and reasoning."""
    completion = partial(ChatCompletion, body, service)
    if model := read_model(body.model, service):
        request, extras = decision_request(model, body, [body.messages], service)
        names = MODEL_NAMES | {r"inputs(\[0\])?": "messages"}
    else:
        tools = tool_parameters(body, service.text)
        request = _generation(
            body,
            body.messages,
            max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.logprobs,
            chat_template_kwargs=_effort(body.reasoning_effort, service.text) | body.chat_template_kwargs,
            **tools,
        )
        extras = Extras(top_logprobs=body.top_logprobs, json_after=strict_opening(body, service.text))
        holder = "tools or response_format" if body.answer_schema is not None else "tools"
        names = {"inputs": "messages"} | ({"response_format.*": holder} if "response_format" in tools else {})
    if body.verbosity != "medium":  # the Agents SDK sends one by default, so it cannot be refused
        extras = replace(extras, warnings=(*extras.warnings, "verbosity had no effect: say it in the prompt."))
    return Exchange(request, lambda call: completion(call).reply(), completion, extras, names)


@json_route(router, "/responses", ResponseRequest, Json)
def responses(body: ResponseRequest, service: "Service") -> Exchange:
    """A chat completion in the shape of OpenAI's Responses API. Nothing is stored."""
    with renaming(CHAT_NAMES):
        chat = body.as_chat()
        exchange = chat_completions(chat, service)
    response = partial(ResponseReply, body, chat, service)
    names = {**exchange.names, **CHAT_NAMES}
    return replace(exchange, reply=lambda call: response(call).reply(), stream=response, names=names)


@json_route(router, "/embeddings", EmbeddingRequest, Json)
def embeddings(body: EmbeddingRequest, service: "Service") -> Exchange:
    """The raw last-token state of each text, never normalised. A text longer than the context is refused."""
    inputs = as_inputs(body.input)
    if body.dimensions and body.dimensions != service.width:
        raise InvalidInput(f"not supported; leave it out, or set it to {service.width}", "dimensions")
    if read_model(body.model, service):
        raise InvalidInput("embeddings decide nothing; use another name, and verifier for a score", "model")
    if not isinstance(inputs[0], str):
        # Nothing in a request tells OpenAI's ids from this model's.
        cause = "token ids are refused, since clients send those of OpenAI's tokenizer: send text (in LangChain, "
        raise InvalidInput(f"{cause}check_embedding_ctx_length=False), or this model's own ids to /embed", "input")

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
    return Exchange(request, reply, extras=Extras(refuse_cut=True), names={"inputs": "input"})


@router.get("/models")
def models(request: Request) -> Json:
    """The one model that is served, then the names that stand for answer and check mode."""
    gateway = gateway_of(request)
    names = [gateway.settings.model, *deciding_models(gateway.require_service())]
    return {"object": "list", "data": list(map(_listed, names))}


@router.get("/models/{id:path}")
def model(id: str, request: Request) -> Json:
    """A model, by the id that the list gives."""
    gateway = gateway_of(request)
    service, served = gateway.require_service(), gateway.settings.model
    if id != served and id not in deciding_models(service):
        raise NotFound(f"No model has the id {id!a:.80}; this server has {served}")
    return _listed(id)


def _listed(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "lasttoken"}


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
    if body.fields:
        raise InvalidInput("only an answer: or check: model takes them", "fields")
    return parse(
        PredictRequest, {"inputs": inputs, "parameters": body.parameters() | parameters, "stream": body.stream}
    )
