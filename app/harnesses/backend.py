"""The model that an evaluation talks to: a running server's, or one loaded here."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from ..client import Client
from ..core.settings import Settings


@dataclass(frozen=True)
class Backend:
    predict: Callable[[dict[str, Any]], dict[str, Any]]
    tokenize: Callable[[str, bool], list[int]]  # the text, and whether to add special tokens
    info: dict[str, Any]  # as /info
    tokenizer_info: dict[str, Any]  # as /tokenizer_info


@contextmanager
def open_backend(settings: Settings, url: str | None) -> Iterator[Backend]:
    if url:
        with Client(url, settings.api_key.get_secret_value() if settings.api_key else None) as client:

            def tokenize(text: str, special: bool) -> list[int]:
                return client.post("/tokenize", {"prompt": text, "add_special_tokens": special})["tokens"]

            yield Backend(
                lambda body: client.post("/predict", body), tokenize, client.get("/info"), client.get("/tokenizer_info")
            )
    else:
        from ..service import Service

        with closing(Service(settings)) as service:
            yield Backend(service.predict, service.text.encode, service.info(), service.tokenizer_info())
