"""The first prompts as the model will read them. No weights are loaded."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from ...api.request import PredictRequest
from ...core.strict import parse
from ..context import Context
from .batches import request
from .source import CollectedExamples

PREVIEWED_ROWS = 5
Render = Callable[[dict[str, Any]], tuple[str, int]]


def preview(examples: CollectedExamples, context: Context) -> list[dict[str, Any]]:
    shown, render = [], _by_server(context) if context.url else _by_tokenizer(context)
    for example in islice(examples, PREVIEWED_ROWS):
        prompt, tokens = render(request([example], examples.settings, with_prompt_state=False))
        entry = {
            "id": example.id,
            "action": "generate" if example.kind == "generate" else "embed",
            "prompt": prompt,
            "prompt_tokens": tokens,
            "references": example.references,
            "understood_as": list(examples.understood(example)) or None,
            "unanswerable": example.references == [] or None,
            "answer": example.answer,
            "label": example.label,
            "marked": [(example.answer or "")[each.start : each.end] for each in example.spans or ()] or None,
        }
        shown.append({name: value for name, value in entry.items() if value is not None})
    return shown


def _by_server(context: Context) -> Render:
    def render(body: dict[str, Any]) -> tuple[str, int]:
        least = {"n": 1, "max_new_tokens": 1} if body["parameters"]["mode"] == "generate" else {}
        parameters = body["parameters"] | least | {"return_token_ids": True}
        (ids,) = context.predict(body | {"parameters": parameters})["prompt_token_ids"]
        return context.predictor.detokenize(ids), len(ids)

    return render


def _by_tokenizer(context: Context) -> Render:
    from ...model.text import TextCodec, load_tokenizer
    from ...service.prompts import PromptEncoder

    own = context.settings
    tokenizer = load_tokenizer(own.model, own.revision, own.trust_remote_code)
    codec = TextCodec(tokenizer, [], len(tokenizer))

    def render(body: dict[str, Any]) -> tuple[str, int]:
        asked = parse(PredictRequest, body)
        ids = PromptEncoder(codec, asked.parameters, asked.parameters.max_length).encode(asked.items[0], "prompt")
        return codec.decode(ids), len(ids)

    return render
