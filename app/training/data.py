"""Training examples held as columns, so that a batch costs one index operation per column."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from ..core.errors import InvalidInput

Batch = dict[str, Tensor]
Indices = NDArray[np.int64]


class TensorRows(Dataset[Batch]):
    """Named tensors of one length. The loop reads `label` and `group` for pairs, and `length` for the curriculum."""

    def __init__(self, **columns: Tensor) -> None:
        self.columns = {name: torch.as_tensor(column) for name, column in columns.items()}
        sizes = {name: len(column) for name, column in self.columns.items()}
        if len(set(sizes.values())) != 1:
            raise InvalidInput(f"Columns must have one length, but have {sizes}")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int | slice | Tensor) -> Batch:
        return {name: column[index] for name, column in self.columns.items()}


class Examples:
    """What the loop needs from a dataset: `TensorRows`, or any sequence of dicts."""

    def __init__(self, dataset: Any, role: str) -> None:
        if not len(dataset):
            raise InvalidInput(f"The {role} set is empty")
        self._dataset = dataset
        self._columns = dataset.columns if isinstance(dataset, TensorRows) else _plan_columns(dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def column(self, name: str) -> NDArray[Any] | None:
        return self._columns[name].cpu().numpy() if name in self._columns else None

    def batch(self, indices: Indices) -> Batch:
        if isinstance(self._dataset, TensorRows):
            return self._dataset[torch.from_numpy(indices)]
        return default_collate([self._dataset[index] for index in indices.tolist()])

    def checksum(self) -> int:
        checksum = len(self)
        for column in self._columns.values():
            checksum = zlib.crc32(column.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
        return checksum


def _plan_columns(dataset: Sequence[dict[str, Any]]) -> Batch:
    """The columns that decide batches, read item by item. Groups may be named by strings."""
    names = [name for name in ("label", "group", "length") if name in dataset[0]]
    if not names:
        return {}
    rows = [[item[name] for name in names] for item in map(dataset.__getitem__, range(len(dataset)))]
    columns = {name: np.array(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}
    if "group" in columns:
        columns["group"] = np.unique(columns["group"], return_inverse=True)[1]
    return {name: torch.from_numpy(column) for name, column in columns.items()}
