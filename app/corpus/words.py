"""Tokenizes each distinct word of a batch once, for tokenizers where that provably changes nothing.

Byte-level BPE first splits text by a pattern, and merges only within the parts. The patterns here never join visible
text to a space after it, nor a letter or digit to a line feed or punctuation after it, and never look back. So text
may be cut at those places, and each word encoded alone.
"""

import json
import re
import string
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import AddedToken, Tokenizer

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS_AND_SIGNS = (
    (_CONTRACTION + "|" + _LEAD + r"\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"),  # Llama 3, Qwen 2 and 3
    (_CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    (  # o200k
        f"{_LEAD}{_CAPITALS}*{_SMALL}+{_CONTRACTION}?|{_LEAD}{_CAPITALS}+{_SMALL}*{_CONTRACTION}?",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    ),
)
SAFE_PATTERNS = tuple(
    f"{letters}|{digits}|{signs}|{_SPACES}"
    for letters, signs in _LETTERS_AND_SIGNS
    for digits in (r"\p{N}", r"\p{N}{1,3}")
)
WORD_END = re.compile(r"[!-~](?= )|[0-9A-Za-z](?=\n)")

# No word holds this, since it has a cut inside. As a token of its own, it keeps the words of one call apart.
_SEPARATOR = "<word edge>"
_WORDS_PER_CALL = 256
# U+180E and U+FEFF are white space to some regex engines.
_BLANKS = [*filter(str.isspace, map(chr, range(0x3001))), "\u180e", "\ufeff"]


def splits_into_words(description: dict[str, Any], parse_special_tokens: bool) -> bool:
    """Judges a parsed tokenizer.json. Whatever is not known to be safe is not."""
    steps = _steps(description["pre_tokenizer"], "pretokenizers")
    return (
        description["model"]["type"] == "BPE"
        and all(step["type"] == "NFC" for step in _steps(description["normalizer"], "normalizers"))
        and any(map(_splits_by_a_safe_pattern, steps))
        and all(_splits_by_a_safe_pattern(step) or _keeps_words(step) for step in steps)
        and _bytes_are_mapped_last(steps)
        and not any(map(_reaches_past_its_word, _matched_tokens(description, parse_special_tokens)))
    )


def _matched_tokens(description: dict[str, Any], parse_special_tokens: bool) -> list[dict[str, Any]]:
    """The added tokens that are looked for in the text, before any pattern."""
    return [token for token in description["added_tokens"] if parse_special_tokens or not token["special"]]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def _splits_by_a_safe_pattern(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        return step["pattern"].get("Regex") in SAFE_PATTERNS and step["behavior"] == "Isolated"
    return step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]


def _keeps_words(step: dict[str, Any]) -> bool:
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])


def _bytes_are_mapped_last(steps: list[dict[str, Any]]) -> bool:
    """After ByteLevel a space is a letter, which a later pattern would join to the word before."""
    return all(step["type"] != "ByteLevel" for step in steps[:-1])


def _reaches_past_its_word(token: dict[str, Any]) -> bool:
    inside = token["content"].lstrip()
    return token["lstrip"] or token["rstrip"] or token["single_word"] or " " in inside or "\n" in inside


class WordEncoder:
    """All the heavy steps release the GIL. Nothing is remembered between batches."""

    def __init__(self, description: dict[str, Any], parse_special_tokens: bool) -> None:
        self._backend = Tokenizer.from_str(json.dumps(description))
        self._backend.encode_special_tokens = not parse_special_tokens
        self._backend.add_tokens([AddedToken(_SEPARATOR, normalized=False)])
        self._separator_id = self._backend.token_to_id(_SEPARATOR)

        is_cut = np.zeros((256, 256), bool)  # [byte before, byte after]
        is_cut[:, ord(" ")] = True
        is_cut[[blank.encode()[-1] for blank in _BLANKS], ord(" ")] = False
        signs = string.punctuation.replace("'", "") + "\n"
        is_cut[np.ix_(list((string.ascii_letters + string.digits).encode()), list(signs.encode()))] = True
        for token in _matched_tokens(description, parse_special_tokens):
            content = list(token["content"].encode())
            is_cut[content[:-1], content[1:]] = False
        self._is_cut = is_cut.ravel()

    def encode(self, texts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of text `i` are `ids[edges[i] : edges[i + 1]]`."""
        data = np.frombuffer(b"".join(texts), np.uint8)
        text_edges = np.cumsum([0, *map(len, texts)])
        is_edge = np.empty(len(data) + 1, bool)
        is_edge[1:-1] = self._is_cut[data[:-1].astype(np.uint16) << 8 | data[1:]]
        is_edge[text_edges] = True
        word_edges = np.flatnonzero(is_edge)
        words = pa.LargeStringArray.from_buffers(len(word_edges) - 1, pa.py_buffer(word_edges), pa.py_buffer(data))
        coded = words.dictionary_encode()

        known_ids, starts, lengths = self._encode_each(coded.dictionary.to_numpy(zero_copy_only=False).tolist())
        which = coded.indices.to_numpy()
        starts, lengths = starts[which], lengths[which]
        id_edges = np.concatenate(([0], np.cumsum(lengths)))
        ids = known_ids[np.repeat(starts - id_edges[:-1], lengths) + np.arange(id_edges[-1])]
        return ids, id_edges[np.searchsorted(word_edges, text_edges)]

    def _encode_each(self, words: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, and where each word's start and how many they are."""
        groups = [words[start : start + _WORDS_PER_CALL] for start in range(0, len(words), _WORDS_PER_CALL)]
        joined = [_SEPARATOR.join([*group, ""]) for group in groups]
        encodings = self._backend.encode_batch_fast(joined, add_special_tokens=False)
        ids = np.concatenate([np.array(encoding.ids, np.uint32) for encoding in encodings])
        ends = np.flatnonzero(ids == self._separator_id)
        if len(ends) != len(words):
            raise RuntimeError("The tokenizer joined words that it should have kept apart")
        starts = np.concatenate(([0], ends[:-1] + 1))
        return ids, starts, ends - starts
