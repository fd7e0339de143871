"""Inspect's OpenAI-compatible client, asking for the state and holding on to all that is ours in a reply."""

import logging
import os
from typing import Any

from inspect_ai.model import ChatCompletionChoice, GenerateConfig, ModelOutput
from inspect_ai.model._providers.openai_compatible import OpenAICompatibleAPI
from inspect_ai.solver._task_state import sample_state
from inspect_ai.tool import ToolInfo
from openai.types.chat import ChatCompletion

logger = logging.getLogger(__name__)


class LasttokenAPI(OpenAICompatibleAPI):
    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        verifier: str | None = None,
        fields: str | list[str] | None = None,
        **model_args: Any,
    ) -> None:
        """`fields` names the keys of a sample's metadata that the verifier's recipe needs beside the question."""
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
        self._fields = [fields] if isinstance(fields, str) else fields or []
        self._warned: set[str] = set()

    def resolve_stream(self, config: GenerateConfig) -> bool:
        return False  # Inspect's stream reader keeps only the fields it knows

    def completion_params(self, config: GenerateConfig, tools: bool) -> dict[str, Any]:
        params = super().completion_params(config, tools)
        return params | {"extra_body": self._asked | self._fields_of_the_sample() | (params.get("extra_body") or {})}

    def _fields_of_the_sample(self) -> dict[str, Any]:
        if not self._fields:
            return {}
        metadata = state.metadata if (state := sample_state()) else {}
        if lacking := [name for name in self._fields if name not in metadata]:
            raise ValueError(f"fields names {lacking[0]}, and this sample's metadata has no such key")
        return {"fields": {name: metadata[name] for name in self._fields}}

    def chat_choices_from_completion(
        self, completion: ChatCompletion, tools: list[ToolInfo]
    ) -> list[ChatCompletionChoice]:
        choices = super().chat_choices_from_completion(completion, tools)
        shared = {name: value for name, value in (completion.model_extra or {}).items() if name in ("warning", "best")}
        if (warning := shared.get("warning")) and warning not in self._warned:
            self._warned.add(warning)
            logger.warning(warning)
        for choice, raw in zip(choices, completion.choices, strict=True):
            choice.message.metadata = (raw.model_extra or {}) | shared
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
