"""The compiled attention as one layer of any transformers model."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .....model.spec import AttentionSpec
from ..batch import PackedBatch
from .attention import NO_WINDOW, Heads, attend, query_runs, scratch, store_kv
from .rows import copy_row, tile_rows
from .simd import LANES, kernel, pointer
from .team import claim_rows, entry_point, join, launch, team_size
from .tiles import ROWS, TILE, aligned, as_tensor, element_type, elements, round_up, row_of


class CompiledStore:
    def __init__(self, spec: AttentionSpec, blocks: int) -> None:
        size = Heads(0, spec.heads, spec.key_width, 0).block_elements
        self._store = aligned(blocks, size, dtype=element_type(spec.dtype))
        self.by_block = [as_tensor(self._store)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, spec: AttentionSpec) -> Tensor:
        """A layer that shares this store writes the same keys and values again."""
        threads, heads = team_size(), Heads(query.shape[1], spec.heads, spec.key_width, float(spec.scale))
        qkv = torch.cat([query, key, value], 1).flatten(1).to(spec.dtype)
        rows, out = round_up(len(qkv), ROWS), qkv.new_empty(query.shape).flatten(1)
        buffers = torch.empty(rows, qkv.shape[1]).numpy(), elements(out.new_empty(rows, out.shape[1]))
        room = batch.once(heads, lambda: scratch(threads, heads, int(batch.positions.max()), self._store.dtype))
        sharing = heads.queries // heads.keys
        runs = batch.once(("runs", sharing), lambda: query_runs(batch.table_starts, sharing))
        plan = np.arange(len(qkv)), runs, batch.positions, batch.table_starts, batch.table, batch.slots
        arguments = elements(out), elements(qkv), self._store, heads, spec.window or NO_WINDOW, plan, buffers + room
        launch(_attention, threads, *arguments)
        return out.view(query.shape)


@entry_point
def _attention(
    threads: int, board: Any, out: Any, qkv: Any, store: Any, heads: Heads, window: int, plan: Any, buffers: Any
) -> None:
    for thread in prange(threads):
        _attend(join(board, thread, threads), thread, out, qkv, store, heads, window, plan, buffers)


@kernel
def _attend(
    member: Any, thread: int, out: Any, qkv: Any, store: Any, heads: Heads, window: int, plan: Any, buffers: Any
) -> None:
    rows, runs, positions, table_starts, table, slots = plan
    tiled_qkv, tiled_out = pointer(buffers[0]), pointer(buffers[1])
    tile_rows(member, tiled_qkv, pointer(qkv), len(rows), qkv.shape[1])
    for row in claim_rows(member, len(rows)):
        store_kv(pointer(store), heads, row_of(tiled_qkv, qkv.shape[1], row), slots, row)
    indices = rows, runs, pointer(positions), pointer(table_starts), pointer(table)
    room = pointer(buffers[2][thread]), pointer(buffers[3][thread])
    attend(member, tiled_out, tiled_qkv, pointer(store), heads, window, indices, room)
    for row in claim_rows(member, len(rows)):
        copy_row(pointer(out[row]), LANES, row_of(tiled_out, out.shape[1], row), TILE, out.shape[1])
