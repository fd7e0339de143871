"""Cuts a step into tiles for the attention kernels."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .....model.spec import AttentionSpec
from ...step import BLOCK_TOKENS, blocks_for
from ..batch import PackedBatch, upload
from ..torch.attention import TorchStore
from . import attention
from .launch import launch, padded

_UNBOUNDED = 2**30
# A decoding row's context is split, so that a few rows still fill the card, and one long row holds up no step.
_PROGRAMS, _FEWEST_SPLITS, _MOST_SPLITS, _SHORTEST_SPLIT = 1024, 8, 32, 128
_DECODE_PAIRS = 16
_TILE_BYTES = 2**14  # of keys, or of queries: with values, and two tiles in flight, that fits any card's shared memory


class TritonStore(TorchStore):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, spec: AttentionSpec) -> Tensor:
        self.write(key, value, batch, spec)
        query, device = query.contiguous(), query.device
        heads, group, indices = query.shape[1], query.shape[1] // spec.heads, batch.on(device)
        value_lanes = padded(spec.value_width)
        key_lanes = padded(spec.key_width - spec.value_width if spec.latent else spec.key_width)
        # Products in float32 run on the plain cores, where large tiles spill their registers.
        longest = 32 if spec.dtype == torch.float32 else 64
        side = min(longest, max(16, _TILE_BYTES // (max(key_lanes, value_lanes) * spec.dtype.itemsize)))

        def run(tiles: Tensor, pairs: int, splits: int, output: Tensor, log_totals: Tensor | None) -> None:
            launch(
                attention.attend,
                (len(tiles), spec.heads, splits),
                *(query, self.keys, None if spec.latent else self.values, output, log_totals, spec.sinks),
                *(tiles, indices.positions, indices.table_starts, indices.table),
                *(float(spec.scale), spec.softcap and float(spec.softcap)),
                *(spec.window or _UNBOUNDED, spec.chunk or _UNBOUNDED),
                HEADS=spec.heads,
                GROUP=group,
                KEY_WIDTH=spec.key_width,
                VALUE_WIDTH=spec.value_width,
                BLOCK_TOKENS=BLOCK_TOKENS,
                SHORTEST_SPLIT=_SHORTEST_SPLIT,
                TILE_PAIRS=pairs,
                TILE_KEYS=side,
                KEY_LANES=key_lanes,
                VALUE_LANES=value_lanes,
                num_stages=2,
            )

        output = query.new_empty(len(query), heads, spec.value_width)
        if len(tiles := _tiles(batch, device, group, side, decoding=False)):
            run(tiles, side, 1, output, None)
        if len(tiles := _tiles(batch, device, group, _DECODE_PAIRS, decoding=True)):
            rows = batch.once(("decoding", device), lambda: upload(batch.first_rows[batch.counts == 1], device))
            splits = max(_FEWEST_SPLITS, _PROGRAMS // (len(tiles) * spec.heads))
            splits = min(splits, _MOST_SPLITS, -(-min(len(self.keys), spec.window or _UNBOUNDED) // _SHORTEST_SPLIT))
            parts = query.new_empty(len(rows), heads, splits, spec.value_width, dtype=torch.float32)
            log_totals = parts.new_empty(parts.shape[:3])
            run(tiles, _DECODE_PAIRS, splits, parts, log_totals)
            sizes = {"WIDTH": spec.value_width, "SPLITS": _MOST_SPLITS, "LANES": value_lanes}
            launch(attention.merge, (len(rows), heads), output, parts, log_totals, rows, splits, **sizes)
        return output


def _tiles(batch: PackedBatch, device: torch.device, group: int, pairs: int, decoding: bool) -> Tensor:
    """[tiles, 2], of the chunks that have one token, or of the others."""

    def cut() -> Tensor:
        chosen = (batch.counts == 1) == decoding
        starts, sizes = batch.first_rows[chosen] * group, batch.counts[chosen] * group
        counts = -(-sizes // pairs)
        firsts = np.repeat(starts - (counts.cumsum() - counts) * pairs, counts) + np.arange(counts.sum()) * pairs
        return upload(np.stack([firsts, np.minimum(firsts + pairs, np.repeat(starts + sizes, counts)) - 1], 1), device)

    return batch.once(("tiles", device, group, pairs, decoding), cut)


def check_long_context(spec: AttentionSpec) -> None:
    """The parity check's texts fit in one tile of keys. This holds several tiles and splits against torch."""
    spec, draw = replace(spec, window=None, chunk=None), torch.Generator(spec.device).manual_seed(0)
    positions = np.array([*range(_SHORTEST_SPLIT - 9, _SHORTEST_SPLIT + 9), 2 * _SHORTEST_SPLIT + 5])
    table, zeros = np.arange(blocks_for(positions[-1] + 1))[::-1].copy(), np.zeros_like(positions)
    slots = table[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    first_rows, counts = np.array([0, len(positions) - 1]), np.array([len(positions) - 1, 1])
    batch = PackedBatch(zeros, positions, zeros, slots, first_rows, counts, zeros[:2], table, zeros[:0], zeros[:0])
    store = TritonStore(spec, len(table))
    for tensor in store.by_block:
        tensor.normal_(generator=draw)
    query = store.keys.new_empty(len(positions), spec.query_heads, spec.key_width)
    query.normal_(std=spec.key_width**-0.5 / spec.scale, generator=draw)
    step = query, store.keys[: len(query)].clone(), store.values[: len(query)].clone(), batch, spec
    found, expected = store.attend(*step).float(), TorchStore.attend(store, *step).float()
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error <= max(1e-3, 8 * torch.finfo(spec.dtype).eps):
        raise ArithmeticError(f"its attention over a long context is {error:.1e} away from torch's")
