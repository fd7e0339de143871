"""The compiled attention as one layer of any transformers model."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .....model.spec import AttentionSpec
from ..batch import Indices, PackedBatch
from .attention import NO_WINDOW, Heads, Layer, Scratch, attend, scratch, store_kv
from .attention_plan import Plan, plan_attention
from .rows import copy_row, tile_rows
from .simd import LANES, pointer
from .team import Member, claim_rows, entry_point, team_size
from .tiles import ROWS, TILE, Elements, Floats, aligned, as_tensor, element_type, elements, round_up, row_of


class _Work(NamedTuple):
    out: Elements  # [tokens, query heads * head width]
    qkv: Elements
    tiled_out: Elements
    tiled_qkv: Floats
    store: Elements
    slots: Indices
    heads: Heads
    window: int
    plan: Plan
    room: Scratch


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
        tiled = elements(out.new_empty(rows, out.shape[1])), torch.empty(rows, qkv.shape[1]).numpy()
        room = batch.once(heads, lambda: scratch(threads, heads, int(batch.positions.max()), self._store.dtype))
        sharing, window = heads.queries // heads.keys, spec.window or NO_WINDOW
        plan = batch.once(("plan", sharing), lambda: plan_attention(batch, np.arange(len(qkv)), sharing, threads))
        work = _Work(elements(out), elements(qkv), *tiled, self._store, batch.slots, heads, window, plan, room)
        _attention(threads, work)
        return out.view(query.shape)


@entry_point
def _attention(member: Member, work: _Work) -> None:
    layer = Layer(pointer(work.tiled_out), pointer(work.tiled_qkv), pointer(work.store), work.heads, work.window)
    (rows, qkv_width), out_width = work.qkv.shape, work.out.shape[1]
    tile_rows(member, layer.qkv, pointer(work.qkv), rows, qkv_width)
    for row in claim_rows(member, rows):
        store_kv(layer.store, layer.heads, row_of(layer.qkv, qkv_width, row), work.slots, row)
    attend(member, layer, work.plan, work.room)
    for row in claim_rows(member, rows):
        copy_row(pointer(work.out[row]), LANES, row_of(layer.out, out_width, row), TILE, out_width)
