"""The first prompts as the model will read them. No weights are loaded."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ...api.schemas import PredictRequest, parse
from ...data.examples import Example
from ..context import Context
from .batches import request
from .settings import CollectSettings

PREVIEWED_ROWS = 5
Render = Callable[[dict[str, Any]], tuple[str, int]]


def preview(examples: Sequence[Example], settings: CollectSettings, context: Context) -> list[dict[str, Any]]:
    shown = []
    with ExitStack() as closing:
        render = _by_server(context, closing) if context.url else _by_tokenizer(context)
        for example in examples:
            prompt, tokens = render(request([example], settings, with_prompt_state=False))
            entry = {
                "id": example.id,
                "action": "generate" if example.kind == "generate" else "embed",
                "prompt": prompt,
                "prompt_tokens": tokens,
                "references": example.references,
                "answer": example.text if example.kind == "answer" else None,
                "label": example.label,
            }
            shown.append({name: value for name, value in entry.items() if value is not None})
    return shown


def _by_server(context: Context, closing: ExitStack) -> Render:
    client = closing.enter_context(context.client())

    def render(body: dict[str, Any]) -> tuple[str, int]:
        least = {"n": 1, "max_new_tokens": 1} if body["parameters"]["mode"] == "generate" else {}
        parameters = body["parameters"] | least | {"return_token_ids": True}
        (ids,) = context.predict(body | {"parameters": parameters})["prompt_token_ids"]
        return client.post("/detokenize", {"tokens": ids})["prompt"], len(ids)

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
