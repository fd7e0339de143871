"""Turns pieces of text into the ids of whole documents."""

import hashlib
import json
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from tokenizers.models import Unigram

from ..core.errors import InvalidInput
from .options import TokenizeOptions
from .words import WORD_END, WordEncoder, splits_into_words

SEAM_CONTEXT = 1024
_SEAM_TRIES = 32
# In a run such as "-----" or "00000", tokens depend on where the run began; starting later shows that.
_SHIFTS = (1, 2, 3, 5, 7)


@dataclass(slots=True)
class TextPiece:
    """A document, or a stretch of a long one."""

    text: bytes
    begins: bool
    ends: bool
    lead: str = ""
    """The characters that `text` starts with only as context: their ids belong to the piece before."""


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    """With begin and end tokens. The first document may have begun in an earlier batch, and the last may go on."""
    document_ends: np.ndarray


class Encoder:
    def __init__(self, tokenizer: Any, settings: TokenizeOptions) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._parse_special = settings.parse_special_tokens
        vocabulary = tokenizer.get_vocab()
        self.dtype = np.dtype("<u2" if max(vocabulary.values()) < 2**16 else "<u4")
        self.bos_id = _marker(vocabulary, "bos_token", settings.bos_token, tokenizer.bos_token_id)
        self.eos_id = _marker(vocabulary, "eos_token", settings.eos_token, tokenizer.eos_token_id)
        if self.eos_id is None:
            raise InvalidInput(f"eos_token: the tokenizer of {settings.model_id} has no end token, so name one")
        self.pad_id = self.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        description = self._describe_backend() if self._backend else {"vocabulary": vocabulary}
        self.fingerprint = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
        is_safe = self._backend and splits_into_words(description, self._parse_special)
        self.by_word = WordEncoder(description, self._parse_special) if is_safe else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Built anew in a Ray task: a pickled tokenizer forgets how it treats special tokens."""
        return Encoder, (self._tokenizer, self._settings)

    def _describe_backend(self) -> dict[str, Any]:
        """Also turns off what a tokenizer.json may have saved for training, which would cut or vary the ids."""
        assert self._backend is not None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = not self._parse_special
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        return json.loads(self._backend.to_str())

    def encode(self, pieces: list[TextPiece]) -> Tokens:
        texts = [piece.text for piece in pieces]
        ids, edges = self.by_word.encode(texts) if self.by_word else self._encode_whole(texts)
        begin, end = (
            np.array([] if self.bos_id is None else [self.bos_id], self.dtype),
            np.array([self.eos_id], self.dtype),
        )
        parts, document_ends, size = [], [], 0
        for piece, start, stop in zip(pieces, edges[:-1].tolist(), edges[1:].tolist(), strict=True):
            if piece.lead:
                start += len(self._lists([piece.lead])[0])
            if piece.begins:
                parts.append(begin)
            parts.append(ids[start:stop])
            size += stop - start + piece.begins * len(begin) + piece.ends
            if piece.ends:
                parts.append(end)
                document_ends.append(size)
        return Tokens(np.concatenate(parts, dtype=self.dtype), np.array(document_ends, np.int64))

    def find_seam(self, text: str) -> tuple[int, str] | None:
        """Where near the middle of `text` a document may be cut, and the lead that the piece after the cut needs."""
        if self.by_word and (word_end := WORD_END.search(text, SEAM_CONTEXT)):
            return word_end.end(), ""
        whole, *shifted = self._lists([text, *(text[shift:] for shift in _SHIFTS)])
        for cut in self._possible_cuts(text)[:_SEAM_TRIES]:
            before = self._lists([text[:cut]])[0]
            after = whole[len(before) :]
            if before and after and whole[: len(before)] == before:
                befores = self._lists([text[shift:cut] for shift in _SHIFTS])
                if all(ids + after == rest for ids, rest in zip(befores, shifted, strict=True)):
                    return cut, text[:cut]
        return None

    def _possible_cuts(self, text: str) -> list[int]:
        cuts = range(SEAM_CONTEXT, len(text) - SEAM_CONTEXT // 2)
        if not (self._backend and isinstance(self._backend.model, Unigram)):
            return list(cuts)
        # Unigram breaks ties by a rounded sum that runs from the word's start, so only whole words are safe.
        splitter = self._backend.pre_tokenizer
        if not splitter or len(splitter.pre_tokenize_str("a b")) < 2:
            return []
        return [cut for cut in cuts if text[cut] == " "]

    def _lists(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "split_special_tokens": not self._parse_special, "verbose": False}
        return self._tokenizer(texts, **options)["input_ids"]

    def _encode_whole(self, texts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of text `i` are `ids[edges[i] : edges[i + 1]]`."""
        lists = self._lists([text.decode() for text in texts])
        edges = np.cumsum([0, *map(len, lists)])
        return np.fromiter(chain.from_iterable(lists), self.dtype, edges[-1]), edges


def _marker(vocabulary: dict[str, int], setting: str, token: str | None, own: int | None) -> int | None:
    if token is None:
        return own
    if token and token not in vocabulary:
        raise InvalidInput(f"{setting}: {token!r:.80} is not a token of this tokenizer")
    return vocabulary[token] if token else None
