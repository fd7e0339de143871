"""The model names `answer:VERIFIER[@ACCURACY][+UPSTREAM]` and `check:VERIFIER[@ACCURACY]+UPSTREAM`."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from ....api.messages import Message
from ....api.options import SamplingOptions
from ....api.request import PredictRequest
from ....core.errors import InvalidInput, NotFound
from ....core.strict import parse
from ....service.results import Extras
from .requests import GenerationRequest

if TYPE_CHECKING:
    from ....service import Service

MODEL_NAMES = {"(accuracy|verifier|fallback)$": "model"}  # the parameters that the name holds
ABSTENTION = "I don't know."
_NAME = re.compile(r"(answer|check):([^@+]+)(?:@([^+]*))?(?:\+(.+))?")
_MODE = re.compile(r"(?:^|\W)(answer|check)s?\s*[:\uff1a=]\s*(.*)", re.IGNORECASE | re.DOTALL)
_LEVEL = re.compile(r"@\s*(?:[01]?[.,]\d+|\d\d%?)\s*(?:\+|$)")
_LONGEST_NAME = 1024
# With these the caller expects a reply of another shape.
_REFUSED = ("logprobs", "echo", "continue_final_message", "verifiers", "token_scores", "prune", "offered_tools")
_CAPS = ("max_tokens", "max_completion_tokens")
_DRAWING = (*SamplingOptions.model_fields, "chat_template_kwargs", "reasoning_effort")


class DecidingModel(NamedTuple):
    mode: str
    verifier: str
    accuracy: float | None
    upstream: str | None


def read_model(model: str | None, service: "Service") -> DecidingModel | None:
    """None stands for plain generation. That never abstains, so a name that only nearly decides is refused."""
    if not model or model == service.settings.model:
        return None
    if found := _NAME.fullmatch(model):
        mode, verifier, level, upstream = found.groups()
        if mode == "check" and not upstream:
            raise NotFound(f"name the upstream whose answers are checked, as in {model:.80}+UPSTREAM", "model")
        try:
            return DecidingModel(mode, verifier, None if level is None else float(level), upstream)
        except ValueError:
            raise InvalidInput(f"{level!a:.40} is no accuracy: write it as in {mode}:facts@0.8", "model") from None
    model = model[:_LONGEST_NAME].strip()
    marked = _MODE.search(model) or re.match(r"(?i)(answer|check)[-_/. ](.*)", model)
    mode, rest = (marked[1].lower(), marked[2]) if marked else ("answer", model)
    verifiers = {name.lower() for name in service.verifier_names()}
    if _MODE.search(model) or _LEVEL.search(rest) or re.split(r"[@+:]", rest)[0].lower() in verifiers:
        raise NotFound(f"no model is named {model!a:.80}; write it as {mode}:{rest or 'VERIFIER@0.8':.80}", "model")
    return None


def deciding_models(service: "Service") -> list[str]:
    upstreams = [f"+{entry.partition('=')[0]}" for entry in service.settings.upstream]
    return [
        f"{mode}:{each['name']}{level}{upstream}"
        for each in service.verifiers()
        if (mode := each.get("mode"))
        for level in ("", *(f"@{offer['accuracy']:g}" for offer in each["accuracies"]))
        for upstream in ([""] if mode == "answer" else []) + upstreams
    ]


def decision_request(
    model: DecidingModel, body: GenerationRequest, inputs: list[Any], service: "Service"
) -> tuple[PredictRequest, Extras]:
    """Applications send a temperature by habit. It goes to the upstream that is checked, or gives way to the recipe."""
    recipe = service.verifier(model.verifier)["recipe"] or {}
    answers, own_format = model.mode == "answer", body.response_format != recipe.get("response_format")
    refused = {
        **{field: getattr(body, field, None) for field in _REFUSED},
        **{field: getattr(body, field) > 1 for field in ("n", "best_of")},
        "response_format": answers and body.answer_schema is not None and own_format,
        "verifier": body.verifier not in (None, model.verifier),
    }
    if field := next(filter(refused.get, refused), None):
        cause = f"not supported with the model {model.mode}:{model.verifier}; leave it out"
        raise InvalidInput(cause, field.removeprefix("offered_"))
    given = body.model_dump(include=body.model_fields_set & {*_DRAWING, *_CAPS, "seed"})
    # What is not dealt with here, the service holds against the recipe.
    parameters = {name: value for name, value in body.parameters().items() if name not in {*_DRAWING, "n", "tools"}}
    parameters |= {"mode": model.mode, "verifier": model.verifier, "accuracy": model.accuracy}
    if answers:
        caps = {name: given[name] for name in _CAPS if name in given}
        cutting = [cap for cap in caps.values() if cap < recipe.get("max_new_tokens", 0)]
        parameters |= {"fallback": model.upstream, "max_new_tokens": min(cutting, default=None)}
        unused = [name for name in _DRAWING if name in given and given[name] != recipe.get(name)]
        warning = f"The verifier's recipe decides how answers are drawn, so {', '.join(unused)} had no effect."
        extras = Extras(warnings=(warning,) * bool(set(unused) - {"response_format"}), upstream_options=caps)
    else:
        parameters["answers"] = [""] * len(inputs)
        extras = Extras(checked_upstream=model.upstream, upstream_options=given)
    questions = [_with_fields(each, body.fields) for each in inputs]
    return parse(PredictRequest, {"inputs": questions, "parameters": parameters, "stream": body.stream}), extras


def _with_fields(asked: str | list[Any], fields: dict[str, Any]) -> Any:
    if not fields:
        return asked
    if taken := fields.keys() & {"question", "messages", "role"}:
        raise InvalidInput("not a field: the question is the prompt, or the last message", f"fields.{min(taken)}")
    if isinstance(asked, list) and isinstance(asked[0], Message):
        return fields | {"messages": [message.for_template() for message in asked]}
    return fields | {"question": asked}
