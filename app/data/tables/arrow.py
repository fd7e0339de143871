"""Parquet files, and datasets of the Hugging Face Hub."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...core.errors import InvalidInput, one_line
from .record import Record, TableReading

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, reading: TableReading) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            yield from _records(str(path), file.iter_batches(_ROWS_AT_ONCE))
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise InvalidInput(f"{path} is not readable as Parquet ({one_line(error)})") from None


def read_hub(name: str, subset: str | None, reading: TableReading) -> Iterator[Record]:
    """`datasets` downloads it once, and maps it from its cache after that."""
    try:
        import datasets
    except ImportError:
        raise InvalidInput("needs the datasets extra: pip install 'lasttoken[datasets]'", "dataset") from None
    try:
        found = datasets.load_dataset(name, subset, split=reading.split)
    except Exception as error:  # the library has no common class for its failures
        raise InvalidInput(f"cannot load {name}: {' '.join(str(error).split()):.600}", "dataset") from None
    if isinstance(found, dict):
        if len(found) != 1:
            raise InvalidInput(f"{name} has several: choose among {', '.join(map(str, found))}", "split")
        (found,) = found.values()
    yield from _records(name, found.with_format("arrow").iter(_ROWS_AT_ONCE))


def _records(source: str, batches: Iterable[Any]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        for values in zip(*map(_values, batch.columns), strict=True):
            number += 1
            yield Record(f"{source}, row {number}", list(zip(batch.column_names, values, strict=True)))


def _values(column: Any) -> list[Any]:
    """A float32 goes by way of its shortest text, so that 0.1 stays 0.1."""
    import pyarrow as pa

    def with_floats_as(leaf: Any, kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct([each.with_type(with_floats_as(leaf, each.type)) for each in kind])
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            inner = with_floats_as(leaf, kind.value_type)
            return kind if inner == kind.value_type else pa.large_list(inner)
        return leaf if pa.types.is_float32(kind) else kind

    kind = column.type
    return column.cast(with_floats_as(pa.string(), kind)).cast(with_floats_as(pa.float64(), kind)).to_pylist()
