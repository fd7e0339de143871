"""Reads the rows of a user's dataset, whichever way it was published or saved."""

from collections.abc import Iterator
from pathlib import Path

from ...core.compression import inner_suffix
from ...core.errors import InvalidInput
from .arrow import read_hub, read_parquet
from .delimited import read_delimited
from .json_rows import read_json
from .literals import nested
from .record import MISSING, ReadingNotes, Record, Shown, TableReading, column_key
from .workbook import read_workbook

__all__ = [
    "MISSING",
    "ReadingNotes",
    "Record",
    "Shown",
    "TableReading",
    "column_key",
    "nested",
    "read_hub",
    "read_table",
]

_TEXT_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
_BINARY_READERS = {".parquet": read_parquet, ".xlsx": read_workbook, ".xlsm": read_workbook}


def read_table(path: Path, reading: TableReading) -> Iterator[Record]:
    """The rows that are not blank. A row that cannot be read comes with a `fault`; a file that cannot, raises."""
    reader = _BINARY_READERS.get(path.suffix.lower()) or _TEXT_READERS.get(inner_suffix(path))
    if reader is None or path.is_dir():
        raise InvalidInput(
            f"{path} must be a file whose name ends in one of {', '.join(_TEXT_READERS | _BINARY_READERS)}; "
            "text may add .gz or .zst"
        )
    if reading.split and reader in (read_delimited, read_parquet):
        raise InvalidInput(f"{path} holds one table, so there is none to choose", "split")
    return (record for record in reader(path, reading) if not record.is_blank)
