"""The dataset file: a `.pt` list of books, each `{"chunks_text": [str], "embeddings": tensor[n, d]}`."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from ..core.errors import InvalidInput, NotFound
from ..core.files import atomic_write, check_version
from ..core.fingerprints import same_model
from ..core.strict import Strict, parse

VERSION = 1


class Embedder(Strict):
    """What made the states. A file from another program may say nothing."""

    model: str | None = None
    fingerprint: str | None = None
    dtype: str | None = None
    chunk_tokens: int | None = Field(None, ge=1, le=256)
    tokenizer_json: str | None = None

    def without_tokenizer(self) -> dict[str, Any]:
        return self.model_dump(exclude={"tokenizer_json"})


@dataclass(frozen=True, eq=False)
class Book:
    name: str
    chunks_text: list[str]
    embeddings: Tensor  # float32 [chunks, width]: the last layer, after the final norm, at each chunk's last token
    origin: Embedder


def write_books(path: Path, books: Sequence[Book]) -> None:
    entries = [vars(book) | {"version": VERSION, "origin": vars(book.origin)} for book in books]
    with atomic_write(path) as file:
        torch.save(entries, file)


def read_books(path: str | Path) -> list[Book]:
    entries = _load(Path(path))
    if not isinstance(entries, list | tuple) or not entries:
        raise InvalidInput(f"{path} must hold a list of books, each a dict with chunks_text and embeddings")
    books: list[Book] = []
    for number, entry in enumerate(entries, 1):
        try:
            books.append(_book(entry, f"book {number}", Path(path)))
            _require_alike(books[0], books[-1])
        except InvalidInput as error:
            raise InvalidInput(f"{path}, book {number}: {error}") from None
    return books


def hold_out(books: Sequence[Book], share: float) -> tuple[list[Book], list[Book]]:
    """The books to train on, and the last `share` of them: at least one on each side."""
    if not 0 <= share < 1:
        raise InvalidInput(f"val_split must be at least 0 and under 1, not {share}")
    if len(books) < 2:
        raise InvalidInput(f"Training and validation need a book each, and there is only {len(books)}")
    held = min(max(1, round(share * len(books))), len(books) - 1)
    return list(books[:-held]), list(books[-held:])


def _load(path: Path) -> Any:
    if not path.is_file():
        raise NotFound(f"{path} is not a file: name the .pt file that embed-books wrote")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InvalidInput(
            f"{path} is not a .pt file of tensors, text, lists and dicts alone. Anything else could run code, "
            "so it was not loaded"
        ) from None
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails in the zip reader or anywhere in the unpickler
        raise InvalidInput(f"{path} is damaged or not a .pt file ({type(error).__name__})") from error


def _book(entry: Any, unnamed: str, path: Path) -> Book:
    if not isinstance(entry, dict) or not {"chunks_text", "embeddings"} <= entry.keys():
        raise InvalidInput("it must be a dict with chunks_text and embeddings")
    check_version(path, entry.get("version", VERSION), VERSION)
    texts, states = entry["chunks_text"], entry["embeddings"]
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise InvalidInput("chunks_text must be a list of one or more strings")
    if "" in texts:
        raise InvalidInput(f"chunk {texts.index('') + 1} is empty")
    is_table = isinstance(states, Tensor) and states.ndim == 2 and not (states.is_nested or states.is_sparse)
    if not (is_table and states.is_floating_point() and states.shape[1]):
        raise InvalidInput("embeddings must be one floating-point tensor of shape [chunks, width]")
    if len(states) != len(texts):
        raise InvalidInput(f"it has {len(texts)} chunks but {len(states)} embeddings")
    states = states.detach().float()
    if len(bad := (~states.isfinite().all(dim=1)).nonzero()):
        raise InvalidInput(f"the embedding of chunk {int(bad[0]) + 1} is not finite")
    return Book(str(entry.get("name", unnamed)), list(texts), states, parse(Embedder, entry.get("origin", {})))


def _require_alike(first: Book, book: Book) -> None:
    if (width := book.embeddings.shape[1]) != first.embeddings.shape[1]:
        raise InvalidInput(f"its embeddings are {width} wide, and those of book 1 are {first.embeddings.shape[1]}")
    if not same_model(book.origin.fingerprint, first.origin.fingerprint):
        models = [each.origin.model or "an unnamed model" for each in (book, first)]
        raise InvalidInput(f"it was embedded by {models[0]}, and book 1 by a different model, {models[1]}")
