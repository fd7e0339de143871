"""Turns a folder of texts into the inverter's dataset."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..client.connection import Body
from ..client.vectors import as_matrix
from ..core.errors import Conflict, InvalidInput, LoadFailed
from ..core.fingerprints import same_model
from ..core.settings import Settings
from ..model.text import load_tokenizer
from .books import Book, Embedder, read_books
from .texts import cut, find_books, read_book, spread

_CHUNKS_PER_REQUEST = 256
_PROBE = "It was 1897, and the tokenizer’s ids had to match."  # noqa: RUF001


def read_texts(pattern: Path) -> dict[str, str]:
    names: dict[str, str] = {}
    for path, name in find_books(pattern).items():
        if (first := names.setdefault(read_book(path), name)) != name:
            raise InvalidInput(f"{first} and {name} hold the same text, which would spoil a held-out test: remove one")
    return {name: text for text, name in names.items()}


def probe_model(predict: Callable[[Body], Body], tokenizer_name: str | None, settings: Settings) -> tuple[Body, Any]:
    """One reply of the model, and a tokenizer that is seen to be its own."""
    probe = predict({"inputs": _PROBE, "parameters": {"mode": "embed", "return_token_ids": True}})
    name, revision = (tokenizer_name, None) if tokenizer_name else (probe["model"], settings.revision)
    try:
        tokenizer = load_tokenizer(name, revision, settings.trust_remote_code)
    except LoadFailed as error:
        raise InvalidInput(f"{error}. Set tokenizer to the model's Hub id or folder") from None
    if not tokenizer.is_fast:
        raise InvalidInput(f"The tokenizer of {name} gives no character offsets, which chunks are cut by")
    if tokenizer(_PROBE)["input_ids"] != probe["prompt_token_ids"][0]:
        raise InvalidInput(f"The tokenizer of {name} is not that of the model, {probe['model']}")
    return probe, tokenizer


class BookChunks:
    """The books, cut for one model."""

    def __init__(self, texts: dict[str, str], probe: Body, tokenizer: Any, tokens: int, most: int | None) -> None:
        self._by_book = {name: spread(cut(text, tokenizer, tokens), most) for name, text in texts.items()}
        self._all = [chunk for each in self._by_book.values() for chunk in each]
        self._width = len(probe["hidden"][0])
        self._embedder = Embedder(
            **{key: probe[key] for key in ("model", "fingerprint", "dtype")},
            chunk_tokens=tokens,
            tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        )

    def requests(self) -> Iterator[Body]:
        for start in range(0, len(self._all), _CHUNKS_PER_REQUEST):
            inputs = self._all[start : start + _CHUNKS_PER_REQUEST]
            yield {"inputs": inputs, "parameters": {"mode": "embed", "encoding": "base64"}}

    def with_states(self, replies: Iterable[Body], progress: Callable[[int, int, str], None]) -> list[Book]:
        pieces, embedder = [], self._embedder
        progress(done := 0, len(self._all), "chunks")
        for reply in replies:
            if any(reply["hit_cap"]):
                raise InvalidInput(
                    f"Chunks of {embedder.chunk_tokens} tokens do not fit the context of {embedder.model}"
                )
            pieces.append(torch.from_numpy(as_matrix(reply["hidden"])))
            progress(done := done + len(pieces[-1]), len(self._all), "chunks")
        states = torch.cat(pieces).split([len(each) for each in self._by_book.values()])
        return [Book(*book, rows, embedder) for book, rows in zip(self._by_book.items(), states, strict=True)]

    def require_same(self, output: Path) -> None:
        """A resumed run may find its finished work, but must not replace another's."""
        books = read_books(output)
        same_chunks = {book.name: book.chunks_text for book in books} == self._by_book
        if not (same_chunks and same_model(books[0].origin.fingerprint, self._embedder.fingerprint)):
            raise Conflict(f"{output} was made from other books, settings or model: set overwrite to replace it")

    def report(self) -> dict[str, Any]:
        counts = {name: len(each) for name, each in self._by_book.items()}
        return {"chunks": len(self._all), "books": counts, "width": self._width} | self._embedder.without_tokenizer()
