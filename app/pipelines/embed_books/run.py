"""Turns a folder of texts into the inverter's dataset."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...client import decode_states
from ...core.errors import Conflict, InvalidInput, LoadFailed
from ...core.files import atomic_write
from ...core.fingerprints import same_model
from ...inverter.books import Book, Origin, read_books, write_books
from ...inverter.texts import cut, find_books, read_book, spread
from ...model.text import load_tokenizer
from ..context import Context, Result
from .settings import EmbedBooksSettings

logger = logging.getLogger(__name__)

_CHUNKS_PER_REQUEST = 256
_PROBE = "It was 1897, and the tokenizer’s ids had to match."  # noqa: RUF001


def run(settings: EmbedBooksSettings, context: Context) -> Result:
    texts = _read_all(settings.books)
    if len(texts) < 3:
        logger.warning("Found only %d of the 3 books that train-inverter needs at least", len(texts))
    probe = context.predict({"inputs": _PROBE, "parameters": {"mode": "embed", "return_token_ids": True}})
    tokenizer = _models_tokenizer(probe, settings, context)
    origin = Origin(
        **{key: probe[key] for key in ("model", "fingerprint", "dtype")},
        chunk_tokens=settings.chunk_tokens,
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
    )
    chunks = {
        name: spread(cut(text, tokenizer, settings.chunk_tokens), settings.max_chunks_per_book)
        for name, text in texts.items()
    }
    parts = settings.output.with_name(f".{settings.output.name}.parts")
    if settings.overwrite or not settings.output.exists():
        write_books(settings.output, _embed_all(chunks, origin, parts, context))
    else:
        _require_same(settings.output, chunks, origin)
    shutil.rmtree(parts, ignore_errors=True)
    counts = {name: len(each) for name, each in chunks.items()}
    report = {"chunks": sum(counts.values()), "books": counts, "width": len(probe["hidden"][0])}
    return Result([settings.output], report | origin.without_tokenizer())


def _read_all(pattern: Path) -> dict[str, str]:
    names: dict[str, str] = {}
    for path, name in find_books(pattern).items():
        if (first := names.setdefault(read_book(path), name)) != name:
            raise InvalidInput(f"{first} and {name} hold the same text, which would spoil a held-out test: remove one")
    return {name: text for text, name in names.items()}


def _models_tokenizer(probe: dict[str, Any], settings: EmbedBooksSettings, context: Context) -> Any:
    name, revision = (settings.tokenizer, None) if settings.tokenizer else (probe["model"], context.settings.revision)
    try:
        tokenizer = load_tokenizer(name, revision, context.settings.trust_remote_code)
    except LoadFailed as error:
        raise InvalidInput(f"{error}. Set tokenizer to the model's Hub id or folder") from None
    if not tokenizer.is_fast:
        raise InvalidInput(f"The tokenizer of {name} gives no character offsets, which chunks are cut by")
    if tokenizer(_PROBE)["input_ids"] != probe["prompt_token_ids"][0]:
        raise InvalidInput(f"The tokenizer of {name} is not that of the model, {probe['model']}")
    return tokenizer


def _embed_all(chunks: dict[str, list[str]], origin: Origin, parts: Path, context: Context) -> list[Book]:
    texts = [text for each in chunks.values() for text in each]
    starts = range(0, len(texts), _CHUNKS_PER_REQUEST)
    context.progress(done := 0, len(texts), "chunks")
    pieces = []

    def embed_from(start: int) -> torch.Tensor:
        return _embed(texts[start : start + _CHUNKS_PER_REQUEST], start, origin, parts, context)

    for piece in context.map_shards(embed_from, starts, workers=2):
        pieces.append(piece)
        context.progress(done := done + len(piece), len(texts), "chunks")
    states = torch.cat(pieces).split([len(each) for each in chunks.values()])
    return [Book(name, each, rows, origin) for (name, each), rows in zip(chunks.items(), states, strict=True)]


def _embed(texts: list[str], start: int, origin: Origin, parts: Path, context: Context) -> torch.Tensor:
    """A part is named by what it holds, so an interrupted run's parts are reused and another run's never are."""
    path = parts / hashlib.sha256(json.dumps([origin.fingerprint, origin.dtype, start, texts]).encode()).hexdigest()
    if path.exists():
        return torch.from_numpy(np.load(path))
    reply = context.predict({"inputs": texts, "parameters": {"mode": "embed", "encoding": "base64"}})
    if (reply["fingerprint"], reply["dtype"]) != (origin.fingerprint, origin.dtype):
        raise Conflict(f"The server changed from {origin.model} in {origin.dtype} to another model or precision")
    if any(reply["hit_cap"]):
        raise InvalidInput(f"Chunks of {origin.chunk_tokens} tokens do not fit the context of {origin.model}")
    states = decode_states(reply["hidden"])
    with atomic_write(path) as file:
        np.save(file, states)
    return torch.from_numpy(states)


def _require_same(output: Path, chunks: dict[str, list[str]], origin: Origin) -> None:
    """A resumed run may find its finished work, but must not replace another's."""
    books = read_books(output)
    same_chunks = {book.name: book.chunks_text for book in books} == chunks
    if not (same_chunks and same_model(books[0].origin.fingerprint, origin.fingerprint)):
        raise Conflict(f"{output} was made from other books, settings or model: set overwrite to replace it")
