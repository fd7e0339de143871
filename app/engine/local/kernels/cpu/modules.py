"""The compiled products and attention as parts of any transformers model."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .....model.hardware import has_matrix_unit
from ...runners.forward import Forward
from ...runners.packed import PackedRunner, Store
from ..torch.attention import AttentionSpec, Layout, TorchStore
from .attention import NO_WINDOW, Heads, attend, query_runs, scratch, store_kv
from .products import PLAIN, pack, product, storage_dtype
from .rows import copy_row, tile_rows
from .simd import LANES, kernel, pointer
from .team import claim_rows, entry_point, join, launch, team_size
from .tiles import PANEL, ROWS, TILE, aligned, element_type, elements, round_up, row_of


def tuned_runner(forward: Forward, windows: list[int | None]) -> PackedRunner:
    if not has_matrix_unit(forward.model.dtype):
        _pack_linears(forward.model)
    return PackedRunner(forward, windows, _compiled_store)


def _pack_linears(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                weight: Any = child.weight.T if type(child) is Conv1D else child.weight
                if weight.shape[1] % LANES == 0:
                    setattr(parent, name, PackedLinear(weight, child.bias))  # type: ignore[arg-type]
                    child.to("meta")


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight.new_empty(0)  # models ask it for their dtype and device
        columns, stored = round_up(self.out_features, PANEL), storage_dtype([weight])
        self._packed = aligned(columns * self.in_features, dtype=element_type(stored))
        pack(weight, stored, self._packed)
        self._bias = aligned(columns)
        if bias is not None:
            self._bias[: self.out_features] = bias.float().numpy()
        self._sums = aligned(team_size(), 2 * TILE)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        tiled = rows.new_empty(round_up(len(rows), ROWS), self.in_features)
        out = torch.empty(len(rows), len(self._bias))
        arrays = out.numpy(), elements(rows), elements(tiled), self._packed, self._bias, self._sums
        launch(_linear, len(self._sums), *arrays)
        return out[:, : self.out_features].to(inputs.dtype).reshape(*inputs.shape[:-1], self.out_features).contiguous()


@entry_point
def _linear(threads: int, board: Any, out: Any, rows: Any, tiled: Any, weights: Any, bias: Any, sums: Any) -> None:
    for thread in prange(threads):
        member = join(board, thread, threads)
        tile_rows(member, pointer(tiled), pointer(rows), len(rows), rows.shape[1])
        outputs = pointer(out), pointer(tiled)
        product(member, outputs, PLAIN, pointer(tiled), weights, bias, len(rows), pointer(sums[thread]))


def _compiled_store(blocks: int, key: Tensor, value: Tensor, variant: AttentionSpec) -> Store:
    plain = variant.softcap is None and variant.sinks is None and key.shape == value.shape
    return CompiledStore(blocks, key) if plain and key.shape[2] % PANEL == 0 else TorchStore(blocks, key, value)


class CompiledStore:
    def __init__(self, blocks: int, key: Tensor) -> None:
        self._dtype = key.dtype
        self._store = aligned(
            blocks * Heads(0, key.shape[1], key.shape[2], 0).block_elements, dtype=element_type(key.dtype)
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, variant: AttentionSpec) -> Tensor:
        batch, threads = layout.batch, team_size()
        heads = Heads(query.shape[1], key.shape[1], key.shape[2], float(variant.scale))
        qkv = torch.cat([query, key, value], 1).flatten(1).to(self._dtype)
        rows, out = round_up(len(qkv), ROWS), qkv.new_empty(query.shape).flatten(1)
        buffers = torch.empty(rows, qkv.shape[1]).numpy(), elements(out.new_empty(rows, out.shape[1]))
        room = scratch(threads, heads, int(batch.positions.max()), self._store.dtype)
        runs = query_runs(batch.table_starts, heads.queries // heads.keys)
        plan = np.arange(len(qkv)), runs, batch.positions, batch.table_starts, batch.table, batch.slots
        arguments = elements(out), elements(qkv), self._store, heads, variant.window or NO_WINDOW, plan, buffers + room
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
