"""The model that a job or a harness talks to."""

import threading
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..core.settings import Settings
from .client import Client
from .connection import Body

if TYPE_CHECKING:
    from ..service import Service


class Predictor:
    """The server at `url`, or else the model that `settings` loads here on first use. Threads may share one."""

    def __init__(self, settings: Settings, url: str | None = None) -> None:
        self._settings = settings
        self._service: Service | None = None
        self._loading = threading.Lock()
        key = settings.api_key.get_secret_value() if settings.api_key else None
        # A large model takes vLLM many minutes to load again, and the later retries are a minute apart.
        retries = 10 + int(settings.vllm_wait_seconds / 60 if settings.vllm_url else 0)
        self._client = Client(url, key, retries=retries, progress=False) if url else None

    def predict(self, body: Body) -> Body:
        """A `/predict` body in, its reply out, at bulk priority."""
        return (self._client or self._here()).predict({**body, "priority": "bulk"})

    def info(self) -> Body:
        return self._client.get("/info") if self._client else self._here().info()

    def tokenizer_info(self) -> Body:
        return self._client.get("/tokenizer_info") if self._client else self._here().tokenizer_info()

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._client:
            return self._client.post("/tokenize", {"prompt": text, "add_special_tokens": add_special_tokens})["tokens"]
        return self._here().text.encode(text, add_special_tokens)

    def detokenize(self, ids: list[int]) -> str:
        if self._client:
            return self._client.post("/detokenize", {"tokens": ids})["prompt"]
        return self._here().text.decode(ids)

    def verifier(self, name: str) -> dict[str, Any]:
        """As `GET /verifiers/{name}` describes it."""
        return self._client.get(f"/verifiers/{quote(name, safe='')}") if self._client else self._here().verifier(name)

    def close(self) -> None:
        if opened := self._client or self._service:
            opened.close()

    def _here(self) -> "Service":
        with self._loading:
            if self._service is None:
                from ..service import Service

                self._service = Service(self._settings)
            return self._service
