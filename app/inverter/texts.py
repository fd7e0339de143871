"""Finds books, reads them and cuts them into chunks."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..core.errors import InvalidInput, TooLarge
from ..core.files import find_files

MAX_BOOK_BYTES = 16 * 2**20
_SUFFIXES = (".txt", ".md")


def find_books(pattern: Path) -> dict[Path, str]:
    """Each book's file and name. A folder's other files, such as covers, are passed over."""
    files = find_files(pattern)
    if pattern.is_dir() and not (files := [path for path in files if path.suffix.lower() in _SUFFIXES]):
        raise InvalidInput(f"{pattern} holds no .txt or .md files; name other text files with a glob")
    for path in files:
        if (size := path.stat().st_size) > MAX_BOOK_BYTES:
            raise TooLarge(f"{path} has {size} bytes, and a book may have {MAX_BOOK_BYTES}: split it")
    folder = os.path.commonpath([path.parent for path in files])
    return {path: path.relative_to(folder).as_posix() for path in files}


def read_book(path: Path) -> str:
    """Each run of white space becomes one space: line wrapping belongs to the file, not to the text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise InvalidInput(f"{path} holds NUL bytes, so it is binary or UTF-16: save it as UTF-8")
    if not (words := text.split()):
        raise InvalidInput(f"{path} holds no text")
    return " ".join(words)


def cut(text: str, tokenizer: Any, chunk_tokens: int) -> list[str]:
    """Slices that join to the text again, each of `chunk_tokens` tokens unless that would part a character."""
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    ends = {end for _, end in spans[chunk_tokens - 1 :: chunk_tokens]}
    return [text[start:end] for start, end in pairwise(sorted({0, *ends, len(text)}))]


def spread(chunks: list[str], most: int | None) -> list[str]:
    count = min(most or len(chunks), len(chunks))
    return [chunks[place * len(chunks) // count] for place in range(count)]
