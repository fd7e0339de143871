"""A step's chunks laid end to end, with no padding."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..step import BLOCK_TOKENS, Copies, Step, blocks_for

Indices = NDArray[np.int64]
_Made = TypeVar("_Made")


class DeviceBatch(NamedTuple):
    """The fields of `PackedBatch` of the same names."""

    tokens: Tensor
    positions: Tensor
    table_starts: Tensor
    slots: Tensor
    first_rows: Tensor
    counts: Tensor
    state_slots: Tensor
    table: Tensor


@dataclass
class PackedBatch:
    # One entry per token.
    tokens: Indices
    positions: Indices
    table_starts: Indices  # where the token's sequence begins in `table`
    slots: Indices  # block * BLOCK_TOKENS + offset
    # One entry per chunk.
    first_rows: Indices
    counts: Indices
    state_slots: Indices
    # The blocks of every sequence, end to end.
    table: Indices
    # The tokens whose output is used.
    state_rows: Indices
    logit_rows: Indices
    _made: dict[Hashable, Any] = field(default_factory=dict, kw_only=True)

    @classmethod
    def of(cls, step: Step) -> "PackedBatch":
        chunks = step.chunks
        tables = [chunk.blocks[: blocks_for(chunk.end)] for chunk in chunks]
        starts, counts, table_sizes, state_slots = np.array(
            [(c.start, c.end - c.start, len(table), c.slot) for c, table in zip(chunks, tables, strict=True)]
        ).T.copy()
        first_rows = counts.cumsum() - counts
        shifts = (first_rows - starts).tolist()
        positions = np.arange(counts.sum()) - np.repeat(shifts, counts)
        table = np.fromiter(chain.from_iterable(tables), np.int64)
        table_starts = np.repeat(table_sizes.cumsum() - table_sizes, counts)
        shifted = list(zip(chunks, shifts, strict=True))
        return cls(
            tokens=np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int64),
            positions=positions,
            table_starts=table_starts,
            slots=table[table_starts + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS,
            first_rows=first_rows,
            counts=counts,
            state_slots=state_slots,
            table=table,
            state_rows=np.array([p + shift for chunk, shift in shifted for p in chunk.state_positions], np.int64),
            logit_rows=np.array([p + shift for chunk, shift in shifted for p in chunk.logit_positions], np.int64),
        )

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """For indices that all layers share."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def on(self, device: torch.device) -> DeviceBatch:
        def upload_together() -> DeviceBatch:
            arrays = [getattr(self, name) for name in DeviceBatch._fields]
            return DeviceBatch(*upload(np.concatenate(arrays), device).split([len(array) for array in arrays]))

        return self.once(device, upload_together)


def upload(indices: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, non_blocking=True)


def copy_rows(tensors: list[Tensor], copies: Copies) -> None:
    moved = [(target, source) for target, source in copies.items() if source is not None]
    cleared = [target for target, source in copies.items() if source is None]
    targets, sources = torch.tensor(moved, dtype=torch.long).view(-1, 2).T
    for tensor in tensors if copies else ():
        tensor.index_copy_(0, targets.to(tensor.device), tensor.index_select(0, sources.to(tensor.device)))
        if cleared:
            tensor.index_fill_(0, torch.tensor(cleared, device=tensor.device), 0)
