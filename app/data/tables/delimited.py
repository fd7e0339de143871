"""CSV and TSV."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from ...core.compression import inner_suffix
from ...core.errors import InvalidInput
from .record import MAX_TITLE_LINES, Record, TableReading, column_key
from .text import MAX_ROW_CHARACTERS, read_lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a file of one column has none, and a comma in it is text
_QUOTING_ADVICE = "Set quoting to false if quotes in this file are plain text"


def read_delimited(path: Path, reading: TableReading) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = read_lines(path, reading.encoding)
    start = list(islice(lines, MAX_TITLE_LINES + 1))
    splits = [_cells([line], separator, strict=False) for line in start for separator in _SEPARATORS]
    if (place := reading.header_among(splits)) is None:
        raise reading.no_header(path, "".join(start[:1]).strip())
    header, above = splits[place], place // len(_SEPARATORS) + 1
    separator = _SEPARATORS[place % len(_SEPARATORS)] if len(header) > 1 else _NO_SEPARATOR
    while not header[-1]:
        header.pop()

    names = sorted(map(column_key, header))
    is_spaced = f"{separator} " in start[above - 1]
    rows = _Rows(path, reading, separator, len(header), _Lines(start[above:], lines, above), is_spaced)
    for where, values in rows:
        if isinstance(values, str):
            yield Record(where, fault=values)
        elif any(values[len(header) :]):
            cause = f"{len(values)} cells under {len(header)} columns; quote text that holds {separator!r}"
            yield Record(where, fault=cause)
        elif len(values) == 1 < len(header) and values[0]:
            yield Record(where, fault=f"1 cell under {len(header)} columns: {values[0]!r:.80}")
        elif len(values) >= len(header) and sorted(map(column_key, values[: len(header)])) == names:
            header = values[: len(header)]  # joined files repeat it, perhaps in another order
        elif any(values):
            if len(values) < len(header):
                reading.notes.add(where, "fewer cells than the header has columns; the last ones are taken as empty")
            yield Record(where, list(zip_longest(header, values[: len(header)], fillvalue="")))


def _cells(lines: "list[str] | _Lines", separator: str, strict: bool = True) -> list[str]:
    row = next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), [])
    return [value.strip() for value in row]


class _Lines:
    """Remembers the lines of the row being read, so that all but its first can be read again."""

    def __init__(self, ahead: list[str], rest: Iterator[str], before: int) -> None:
        self._ahead, self._rest = deque(ahead), rest
        self.before = before
        self.taken: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self._ahead.popleft() if self._ahead else next(self._rest))
        return self.taken[-1]

    def begin_row(self) -> None:
        self.before, self.taken = self.before + len(self.taken), []

    def keep_first(self) -> None:
        self._ahead.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


class _Rows:
    """Each row's place, and its cells or else what is wrong with it.

    TSV is written both with quoting and with none. In the second, a cell that opens with a quote would swallow lines.
    """

    def __init__(
        self, path: Path, reading: TableReading, separator: str, width: int, lines: _Lines, is_spaced: bool
    ) -> None:
        self._path, self._reading, self._separator, self._width, self._lines = path, reading, separator, width, lines
        is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and inner_suffix(path) == ".tsv")
        self._may_be_unquoted = is_tsv and reading.quoting is None
        self._is_spaced = is_spaced  # a space follows the header's separators; otherwise that marks prose
        self._has_long_cells = False  # an earlier row was plainly one, over several lines

    def __iter__(self) -> Iterator[tuple[str, list[str] | str]]:
        while True:
            self._lines.begin_row()
            where = f"{self._path}, line {self._lines.before + 1}"
            values = self._plain(next(self._lines, "")) if self._reading.quoting is False else self._quoted(where)
            if not self._lines.taken:
                return
            yield where, values

    def _plain(self, line: str) -> list[str]:
        return [value.strip() for value in line.split(self._separator)]

    def _is_a_row(self, line: str) -> bool:
        values = self._plain(line)
        return len(values) >= self._width and not any(values[self._width :])

    def _quoted(self, where: str) -> list[str] | str:
        taken = self._lines.taken
        try:
            values = _cells(self._lines, self._separator)
        except csv.Error as error:
            if self._may_be_unquoted and self._is_a_row(taken[0]):
                self._lines.keep_first()
                return self._plain(taken[0])
            cause = f"a quoted cell is not closed, or holds a lone quote ({error}). {_QUOTING_ADVICE}"
            if len(taken) > 1:  # where the next row starts is not known, so this one cannot be skipped
                raise InvalidInput(f"{where}: {cause}") from None
            return cause
        if len(taken) > 1 and self._reading.quoting is None:
            if self._may_be_several(taken, values):
                raise InvalidInput(
                    f"{where}: a quote opens here and closes on line {self._lines.before + len(taken)}, so these "
                    f"lines are one row or several. {_QUOTING_ADVICE}, or to true if they enclose cells"
                )
            self._has_long_cells = True
        return values

    def _may_be_several(self, taken: list[str], values: list[str]) -> bool:
        """Whether two stray quotes could have joined these lines."""
        lines = [line.strip() for line in taken if line.strip()]
        if self._may_be_unquoted:
            return self._is_a_row(taken[0]) and (self._is_a_row(taken[-1]) or "\t" in "".join(values))
        if any('"' in value and "\n" in value for value in values):  # only a program doubles its quotes
            return False
        if self._width == 1:
            return sum(line.rstrip('"').endswith("?") for line in lines) > max(1, len(lines) / 2)
        lines = lines if self._is_spaced else [line.replace(f"{self._separator} ", " ") for line in lines]
        rows = sum(map(self._is_a_row, lines))
        if self._has_long_cells:  # then two or three lines of a passage will look like rows now and then
            return rows == len(lines) > 3
        return self._is_a_row(lines[0]) and rows > len(lines) / 2
