"""Reads named columns from JSONL, CSV and Parquet files, a row at a time."""

import csv
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import InvalidInput, TooLarge

MAX_ROW_CHARACTERS = 2**24
MAX_TITLE_LINES = 50
_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Record:
    where: str  # the file and position, for messages
    cells: dict[str, Any]  # by column_key; an empty CSV cell is "", and a null is left out


def column_key(name: str) -> str:
    """`Question ` is `question`, and `Is correct` is `is_correct`."""
    return "_".join(name.casefold().replace("-", " ").split())


def read_table(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """The rows that are not blank. A CSV file's header is its first line with two of `columns`, which are keys."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None or path.is_dir():
        raise InvalidInput(f"{path} must be a file whose name ends in one of {', '.join(_READERS)}")
    for where, names, values in reader(path, columns):
        if all(value is None or value == "" for value in values):
            continue
        cells: dict[str, Any] = {}
        for key, value in zip(map(column_key, names), values, strict=False):
            if key in cells:
                raise InvalidInput(f"{where}: two columns are named {key}")
            if key in columns and value is not None and value == value:  # pandas writes a null as NaN
                cells[key] = value
        yield Record(where, cells)


_Row = tuple[str, Iterable[str], Collection[Any]]


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise TooLarge(f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS} characters")
            try:
                line.encode()
            except UnicodeEncodeError as error:
                raise InvalidInput(
                    f"{path}, line {number}, character {error.start + 1}: not UTF-8; save the file as UTF-8"
                ) from None
            yield line


def _read_jsonl(path: Path, columns: Collection[str]) -> Iterator[_Row]:
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise InvalidInput(f"{where}: each line must be one JSON object ({cause})") from None
        if not isinstance(row, dict):
            raise InvalidInput(f"{where}: each line must be one JSON object, not a {type(row).__name__}")
        yield where, row.keys(), row.values()


def _read_csv(path: Path, columns: Collection[str]) -> Iterator[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(path)
    start = list(islice(lines, MAX_TITLE_LINES + 1))
    header_line, separator, header = _find_header(path, start, columns)
    rows = csv.reader(chain(start[header_line:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {header_line + rows.line_num + 1}"
        try:
            values = [value.strip() for value in next(rows)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InvalidInput(f"{where}: a quoted cell is not closed, or holds a lone quote ({error})") from None
        if any(values[len(header) :]):
            raise InvalidInput(
                f"{where}: {len(values)} cells under {len(header)} columns; quote text that holds {separator!r}"
            )
        if values[: len(header)] != header:  # joined files repeat it
            yield where, header, values


def _find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if sum(column_key(name) in columns for name in names) >= 2:
                while not names[-1]:
                    names.pop()
                return number, separator, names
    raise InvalidInput(
        f"{path} has no header with two of the columns {', '.join(columns)} in its first {MAX_TITLE_LINES + 1} lines; "
        f"it starts with {''.join(lines[:1]).strip()!r:.200}"
    )


def _read_parquet(path: Path, columns: Collection[str]) -> Iterator[_Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        with pq.ParquetFile(path) as file:
            present = file.schema_arrow.names
            names = [name for name in present if column_key(name) in columns]
            if not names:
                raise InvalidInput(f"{path} has none of the columns {', '.join(columns)}, but {present!s:.200}")
            for batch in file.iter_batches(1024, columns=names):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", row.keys(), row.values()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{path}, after row {number}: not readable as Parquet ({error})") from None


_READERS = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_jsonl,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
