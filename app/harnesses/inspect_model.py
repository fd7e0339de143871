"""Inspect's OpenAI-compatible client, asking for the state and holding on to it."""

import os
from typing import Any

from inspect_ai.model import ChatCompletionChoice, GenerateConfig, ModelOutput
from inspect_ai.model._providers.openai_compatible import OpenAICompatibleAPI
from inspect_ai.tool import ToolInfo
from openai.types.chat import ChatCompletion

_KEPT = ("hidden", "hit_cap", "score")


class LasttokenAPI(OpenAICompatibleAPI):
    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        verifier: str | None = None,
        **model_args: Any,
    ) -> None:
        root = (base_url or os.environ.get("LASTTOKEN_BASE_URL") or "http://127.0.0.1:8000").rstrip("/")
        super().__init__(
            model_name,
            base_url=root.removesuffix("/v1") + "/v1",
            api_key=api_key or os.environ.get("LASTTOKEN_API_KEY") or "unset",  # the openai client insists on one
            config=config or GenerateConfig(),
            service="lasttoken",
            **model_args,
        )
        self._asked = {"return_hidden": True} | ({"verifier": verifier} if verifier else {})

    def resolve_stream(self, config: GenerateConfig) -> bool:
        return False  # Inspect's stream reader keeps only the fields it knows

    def completion_params(self, config: GenerateConfig, tools: bool) -> dict[str, Any]:
        params = super().completion_params(config, tools)
        return params | {"extra_body": self._asked | (params.get("extra_body") or {})}

    def chat_choices_from_completion(
        self, completion: ChatCompletion, tools: list[ToolInfo]
    ) -> list[ChatCompletionChoice]:
        choices = super().chat_choices_from_completion(completion, tools)
        for choice, raw in zip(choices, completion.choices, strict=True):
            extra = raw.model_extra or {}
            choice.message.metadata = {name: extra[name] for name in _KEPT if name in extra}
        return choices

    async def generate(self, *args: Any, **kwargs: Any) -> Any:
        result = await super().generate(*args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        if isinstance(output, ModelOutput) and output.choices[0].message.metadata:
            # Left on its message, a vector would be logged again with every later turn.
            kept = [choice.message.metadata or {} for choice in output.choices]
            for choice in output.choices:
                choice.message.metadata = None
            output.metadata = (output.metadata or {}) | kept[0] | ({"choices": kept} if len(kept) > 1 else {})
        return result
