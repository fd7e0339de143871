"""Tokenizes each distinct word of a batch once, for tokenizers where that provably changes nothing.

Byte-level BPE first splits text by a pattern, and merges only within the parts. The patterns here never join visible
text to a space after it, nor a letter or digit to a line feed after it, and never look back. So text may be cut at
those places, and each word encoded alone.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa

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

# By its last byte, a character that may be white space; U+180E and U+FEFF are for some regex engines.
_BLANKS = [letter for letter in map(chr, range(0x3001)) if letter.isspace()] + ["\u180e", "\ufeff"]
_ENDS_BEFORE = np.zeros((256, 256), bool)
_ENDS_BEFORE[ord(" ")] = True
_ENDS_BEFORE[ord(" "), [blank.encode()[-1] for blank in _BLANKS]] = False
_ENDS_BEFORE[ord("\n"), [byte for byte in range(128) if chr(byte).isalnum()]] = True


def splits_into_words(description: dict[str, Any], parse_special_tokens: bool) -> bool:
    """Judges a parsed tokenizer.json. Whatever is not known to be safe is not."""
    steps = _steps(description["pre_tokenizer"], "pretokenizers")
    matched = [token for token in description["added_tokens"] if parse_special_tokens or not token["special"]]
    return (
        description["model"]["type"] == "BPE"
        and all(step["type"] == "NFC" for step in _steps(description["normalizer"], "normalizers"))
        and any(map(_splits_by_a_safe_pattern, steps))
        and all(_splits_by_a_safe_pattern(step) or _keeps_words(step) for step in steps)
        and _bytes_are_mapped_last(steps)
        and not any(map(_reaches_past_its_word, matched))
    )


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


def distinct_words(texts: list[bytes]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The distinct words, each word in turn as an index into them, and how many words precede each text's end."""
    data = np.frombuffer(b"".join(texts), np.uint8)
    text_ends = np.cumsum([len(text) for text in texts])
    blanks = np.flatnonzero(data[1:] <= ord(" "))
    is_edge = np.zeros(len(data) + 1, bool)
    is_edge[blanks + 1] = _ENDS_BEFORE[data[blanks + 1], data[blanks]]
    is_edge[0] = is_edge[text_ends] = True
    edges = np.flatnonzero(is_edge)
    words = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(data))
    coded = words.dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy(), np.searchsorted(edges, text_ends)
