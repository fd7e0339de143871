"""A few rows from anywhere in a store, in a time and memory that do not grow with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, Literal

from pydantic import ValidationError

from ..core.errors import InvalidInput
from .states import MARK_EVERY, ROWS, Sample, StateStore

LabelFilter = Literal["right", "wrong", "unlabelled", "cut_off", "corrected"]
Within = Literal["all", "questions", "answers"]
SEARCHED_ROWS = 20_000
PAGE_BYTES = 2**24
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Search:
    label: LabelFilter | None = None
    contains: str = ""
    within: Within = "all"

    def __call__(self, sample: Sample) -> bool:
        if self.label and self.label not in (sample.standing, sample.corrected and "corrected"):
            return False
        questions, answers = [sample.question or ""], [sample.text]
        texts = {"all": [sample.id, *questions, *answers], "questions": questions, "answers": answers}[self.within]
        return not self.contains or any(self.contains.casefold() in text.casefold() for text in texts)


def read_page(store: StateStore, search: Search, start: int, limit: int) -> tuple[list[tuple[int, Sample]], int | None]:
    """Rows with their numbers, and where to go on. The checksum is of the whole file, so it is not checked here."""
    page, size, following = [], 0, start
    for row, line in islice(_lines(store, start), SEARCHED_ROWS):
        following, size = row + 1, size + len(line)
        try:
            sample = store.manifest.sample(row, line)
        except ValidationError:
            raise InvalidInput(f"{store.path / ROWS} is damaged at row {row}") from None
        if search(sample):
            page.append((row, sample))
        if len(page) == limit or size > PAGE_BYTES:
            break
    if following == start < len(store):
        raise InvalidInput(f"{store.path / ROWS} is damaged: it ends before row {start}")
    return page, following if following < len(store) else None


def count_rows(store: StateStore, search: Search, start: int = 0) -> tuple[int, int | None]:
    """How many are wanted among the rows that one page may search, and where to go on counting."""
    if search == Search():
        return max(len(store) - start, 0), None
    page, following = read_page(store, search, start, SEARCHED_ROWS)
    return len(page), following


def _lines(store: StateStore, start: int) -> Iterator[tuple[int, bytes]]:
    if start >= len(store):
        return
    marks = store.manifest.marks or [0]
    nearest = min(start // MARK_EVERY, len(marks) - 1)
    with store.whole(ROWS).open("rb") as file:
        file.seek(marks[nearest])
        _skip_lines(file, start - nearest * MARK_EVERY)
        yield from zip(range(start, len(store)), file, strict=False)


def _skip_lines(file: BinaryIO, count: int) -> None:
    """By whole blocks as far as they go, since a store of version 1 has no marks to start from."""
    while count > MARK_EVERY and (block := file.read(_BLOCK_BYTES)):
        if (ends := block.count(b"\n")) >= count:
            file.seek(-len(block), 1)
            break
        count -= ends
    for _ in islice(file, count):
        pass
