"""A row of a table, and how to find a value in it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from ...core.errors import InvalidInput
from .literals import nested

MISSING: Any = object()
MAX_TITLE_LINES = 50


@lru_cache(4096)
def column_key(name: str) -> str:
    """`Question ` is `question`, and `Is correct` is `is_correct`."""
    return "_".join(name.casefold().replace("-", " ").split())


class Shown(str):
    """A number as a spreadsheet shows it."""

    number: float


class ReadingNotes:
    """What was readable but may not be as its author meant it: one sentence for each kind, however many rows."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, int]] = {}

    def add(self, where: str, message: str) -> None:
        first, count = self._seen.get(message, (where, 0))
        self._seen[message] = first, count + 1

    def sentences(self) -> list[str]:
        return [
            f"{first}{f' and {count - 1:,} more' if count > 1 else ''}: {message}"
            for message, (first, count) in self._seen.items()
        ]


@dataclass(frozen=True)
class TableReading:
    """What a reader looks for, and what the user has said about the file."""

    main: Collection[str]  # dotted paths, of which each row has one
    others: Collection[str] = ()  # more that a header may name
    split: str | None = None  # a sheet, a key of a JSON document, or a Hub dataset's split
    encoding: str = "utf-8-sig"
    quoting: bool | None = None
    notes: ReadingNotes = field(default_factory=ReadingNotes)

    def has_main(self, names: Iterable[str]) -> bool:
        return bool(_known(names, self.main))

    def knows(self, name: str) -> bool:
        return bool(_known([name], [*self.main, *self.others]))

    def header_among(self, candidates: Sequence[Sequence[str]]) -> int | None:
        """The first with two known names; failing that, the widest of those that have one of the main ones."""
        for place, names in enumerate(candidates):
            if _known(names, [*self.main, *self.others]) >= 2:
                return place
        fitting = [place for place, names in enumerate(candidates) if self.has_main(names)]
        return max(fitting, key=lambda place: sum(map(bool, candidates[place])), default=None)

    def no_header(self, source: object, start: object) -> InvalidInput:
        return InvalidInput(
            f"{source} has no header with one of the columns {', '.join(self.main)} in its first "
            f"{MAX_TITLE_LINES + 1} lines; it starts with {start!r:.200}. The setting columns maps other names"
        )


def _known(names: Iterable[str], paths: Collection[str]) -> int:
    return len(_keys(tuple(paths)).intersection(map(column_key, names)))


@lru_cache(16)
def _keys(paths: tuple[str, ...]) -> frozenset[str]:
    return frozenset(column_key(name) for path in paths for name in (path, path.partition(".")[0]))


@dataclass(frozen=True)
class Record:
    where: str  # the file and position, for messages
    cells: Sequence[tuple[str, Any]] = ()  # under the file's own names; an empty cell is "" or None
    fault: str | None = None

    @property
    def is_blank(self) -> bool:
        return not self.fault and all(value is None or value == "" for _, value in self.cells)

    @cached_property
    def _by_key(self) -> dict[str, list[Any]]:
        return _by_key(self.cells)

    def get(self, path: str) -> Any:
        """The value at a dotted path, in any letter case, or `MISSING`. A name after a list is taken from each item."""
        value = _lookup(self._by_key, path)
        return None if isinstance(value, float) and value != value else value  # pandas writes a null as NaN


def _by_key(cells: Iterable[tuple[Any, Any]]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for name, value in cells:
        found[column_key(str(name))].append(value)
    return found


def _lookup(by_key: dict[str, list[Any]], path: str) -> Any:
    """A column's own name may hold dots, as in a table that was flattened, so the longest name is tried first."""
    name = path
    while name:
        if found := by_key.get(column_key(name)):
            if len(found) > 1:
                raise InvalidInput(f"two columns are named {column_key(name)}")
            return found[0] if name == path else _inside(found[0], path[len(name) + 1 :])
        name = name.rpartition(".")[0]
    return MISSING


def _inside(value: Any, path: str) -> Any:
    value = nested(value)
    if isinstance(value, dict):
        return _lookup(_by_key(value.items()), path)
    if not isinstance(value, list):
        return None if value is None or value == "" else MISSING
    first, _, rest = path.partition(".")
    if first.removeprefix("-").isdecimal() and len(first) < 10:
        if not -len(value) <= int(first) < len(value):
            return None
        return _inside(value[int(first)], rest) if rest else value[int(first)]
    items = [_inside(item, path) for item in value]
    return MISSING if any(item is MISSING for item in items) else items
