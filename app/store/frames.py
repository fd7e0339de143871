"""A store's rows as a table."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import InvalidInput
from ..core.files import atomic_path

if TYPE_CHECKING:
    from .states import StateStore

_ROWS_AT_ONCE = 8192
_OWN = {
    **dict.fromkeys(("id", "item", "group", "question", "text"), pa.string()),
    "references": pa.list_(pa.string()),
    "label": pa.int8(),
    "label_source": pa.string(),
    "label_reason": pa.string(),
    "hit_cap": pa.int8(),
    "n_tokens": pa.int64(),
    "mean_logprob": pa.float64(),
    "vote": pa.string(),
    "generated": pa.bool_(),
}
_PLAIN: list[tuple[set[type], Any]] = [({bool}, pa.bool_()), ({int}, pa.int64()), ({int, float}, pa.float64())]


def to_pandas(store: "StateStore", layers: Sequence[int]) -> Any:
    try:
        import pandas as pd
    except ImportError:
        raise InvalidInput("to_pandas needs pandas: pip install pandas") from None

    frame = pd.DataFrame([sample.flat() for sample in store])
    frame["label"] = frame["label"].astype("Int8")
    for layer in layers:
        frame[_state_column(store, layer)] = list(np.asarray(store.layer(layer)))
    return frame


def to_parquet(store: "StateStore", path: Path, layers: Sequence[int]) -> None:
    """In flat memory. A kept column of nested or mixed values is written as JSON text."""
    states = {_state_column(store, layer): store.layer(layer) for layer in layers}
    types = _OWN | _kept_types(store) | dict.fromkeys(states, pa.list_(pa.float32(), store.manifest.width))
    with atomic_path(path) as temporary, pq.ParquetWriter(temporary, pa.schema(types)) as writer:
        for start, rows in _parts(store):
            columns = {
                name: pa.FixedSizeListArray.from_arrays(
                    np.asarray(states[name][start : start + len(rows)], np.float32).ravel(), type=kind
                )
                if name in states
                else pa.array([_as(kind, row.get(name)) for row in rows], kind)
                for name, kind in types.items()
            }
            writer.write_table(pa.table(columns, writer.schema))


def _state_column(store: "StateStore", layer: int) -> str:
    return Path(store.file(layer)).stem


def _parts(store: "StateStore") -> Iterator[tuple[int, list[dict[str, Any]]]]:
    samples = iter(store)
    for start in range(0, len(store), _ROWS_AT_ONCE):
        yield start, [sample.flat() for sample in islice(samples, _ROWS_AT_ONCE)]


def _kept_types(store: "StateStore") -> dict[str, Any]:
    seen: dict[str, set[type]] = defaultdict(set)
    for sample in store:
        for name, value in sample.flat().items():
            if name not in _OWN and value is not None:
                seen[name].add(str if type(value) is int and abs(value) > 2**53 else type(value))
    return {name: next((kind for fit, kind in _PLAIN if found <= fit), pa.string()) for name, found in seen.items()}


def _as(kind: Any, value: Any) -> Any:
    needs_text = kind == pa.string() and not isinstance(value, str | None)
    return json.dumps(value, ensure_ascii=False) if needs_text else value
