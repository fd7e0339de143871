"""The models `answer:VERIFIER` and `answer:VERIFIER@ACCURACY`, which stand for answer mode."""

from typing import TYPE_CHECKING, Any

from ....api.schemas import PredictRequest, SamplingOptions, parse
from ....core.errors import InvalidInput
from ....service.results import Extras
from .requests import GenerationRequest

if TYPE_CHECKING:
    from ....service import Service

PREFIX = "answer:"
REFUSAL = "I don't know."
# With these the caller expects a reply of another shape.
_REFUSED = ("logprobs", "echo", "continue_final_message", "verifiers", "token_scores", "prune")
_LEFT_TO_THE_RECIPE = (*SamplingOptions.model_fields, "chat_template_kwargs", "reasoning_effort")


def is_answer_model(model: str | None) -> bool:
    return model is not None and model.startswith(PREFIX)


def answer_models(service: "Service") -> list[str]:
    return [
        f"{PREFIX}{each['name']}{level}"
        for each in service.verifiers()
        if each.get("samples")
        for level in ("", *(f"@{offer['accuracy']:g}" for offer in each["accuracies"]))
    ]


def read_model(model: str) -> tuple[str, float | None]:
    name, at, level = model.removeprefix(PREFIX).partition("@")
    try:
        return name, float(level) if at else None
    except ValueError:
        raise InvalidInput(f"{level!a:.40} is no accuracy: write it as in {PREFIX}facts@0.8", "model") from None


def in_answer_mode(body: GenerationRequest, inputs: list[Any], service: "Service") -> tuple[PredictRequest, Extras]:
    """Applications send a temperature by habit and show no warning, so here the recipe wins and the guarantee holds."""
    name, accuracy = read_model(body.model or "")
    recipe = service.verifier(name)["recipe"] or {}
    refused = {
        **{field: getattr(body, field, None) for field in _REFUSED},
        **{field: getattr(body, field) > 1 for field in ("n", "best_of")},
        "tools": getattr(body, "offered_tools", None),
        "response_format": body.answer_schema is not None and body.response_format != recipe.get("response_format"),
        "verifier": body.verifier not in (None, name),
    }
    if field := next(filter(refused.get, refused), None):
        raise InvalidInput(f"not supported with the model {PREFIX}{name}; leave it out", field)
    parameters = {"mode": "answer", "verifier": name, "accuracy": accuracy, "seed": body.parameters()["seed"]}
    for cap in body.model_fields_set & {"max_tokens", "max_completion_tokens"}:
        if getattr(body, cap) < recipe.get("max_new_tokens", 0):
            parameters["max_new_tokens"] = getattr(body, cap)
    given = body.model_fields_set - {"response_format"}
    ignored = [each for each in _LEFT_TO_THE_RECIPE if each in given and getattr(body, each) != recipe.get(each)]
    warning = f"The verifier's recipe decides how answers are drawn, so {', '.join(ignored)} had no effect."
    request = parse(PredictRequest, {"inputs": inputs, "parameters": parameters, "stream": body.stream})
    return request, Extras(warnings=(warning,) * bool(ignored))
