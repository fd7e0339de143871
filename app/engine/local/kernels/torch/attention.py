"""Attention over the KV store, on a gathered copy of each context."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .....model.spec import AttentionSpec
from ...step import BLOCK_TOKENS
from ..batch import Indices, PackedBatch, upload

_GATHERED_TOKENS = 2**16  # bounds the copy of keys and values that one group makes
_SCORES = 2**26  # bounds a matrix of scores, where one has to be built
# Not cuDNN, which plans again for each new shape, and has been reported to corrupt its output.
_BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchStore:
    """Keys and values are [blocks * BLOCK_TOKENS, heads, head width]."""

    def __init__(self, spec: AttentionSpec, blocks: int) -> None:
        def empty(width: int) -> Tensor:
            return torch.empty(blocks * BLOCK_TOKENS, spec.heads, width, dtype=spec.dtype, device=spec.device)

        self.keys = empty(spec.key_width)
        self.values = self.keys[..., : spec.value_width] if spec.latent else empty(spec.value_width)
        self.by_block = [
            tensor.view(blocks, -1) for tensor in ([self.keys] if spec.latent else [self.keys, self.values])
        ]

    def write(self, key: Tensor, value: Tensor, batch: PackedBatch, spec: AttentionSpec) -> None:
        if spec.shares is None:
            slots = batch.on(key.device).slots
            self.keys[slots] = key
            if not spec.latent:
                self.values[slots] = value.to(spec.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, spec: AttentionSpec) -> Tensor:
        self.write(key, value, batch, spec)
        device = query.device
        output = query.new_empty(*query.shape[:2], spec.value_width)
        for group in batch.once((device, spec.window, spec.chunk), lambda: _groups(batch, spec)):
            queries, keys = query[group.rows].transpose(1, 2), self.keys[group.slots].transpose(1, 2)
            values = keys[..., : spec.value_width] if spec.latent else self.values[group.slots].transpose(1, 2)
            output[group.rows] = _attend(queries, keys, values, group.visible, spec).transpose(1, 2)
        return output


@dataclass
class _Group:
    """Chunks of similar shape. Padding repeats a chunk's own last row and slot, so no stale memory is read."""

    rows: Tensor  # [chunks, queries]
    slots: Tensor  # [chunks, keys]
    visible: Tensor  # [chunks, 1, queries, keys]


def _oldest_seen(positions: Indices, spec: AttentionSpec) -> Indices:
    if spec.window:
        return np.maximum(positions - spec.window + 1, 0)
    return positions - positions % spec.chunk if spec.chunk else np.zeros_like(positions)


def _groups(batch: PackedBatch, spec: AttentionSpec) -> list[_Group]:
    device, oldest_by_row = spec.device, _oldest_seen(batch.positions, spec)
    oldest = oldest_by_row[batch.first_rows]
    spans = batch.positions[batch.first_rows] + batch.counts - oldest
    alike = defaultdict(list)
    for chunk, (queries, keys) in enumerate(zip(batch.counts.tolist(), spans.tolist(), strict=True)):
        alike[queries.bit_length(), keys.bit_length()].append(chunk)

    groups = []
    for (_, key_bits), chunks in alike.items():
        size = max(1, _GATHERED_TOKENS >> key_bits)
        for part in (np.array(chunks[at : at + size])[:, None] for at in range(0, len(chunks), size)):
            rows = batch.first_rows[part] + np.minimum(np.arange(batch.counts[part].max()), batch.counts[part] - 1)
            positions = oldest[part] + np.arange(spans[part].max())
            stored = np.minimum(positions, oldest[part] + spans[part] - 1)
            slots = batch.table[batch.table_starts[rows[:, :1]] + stored // BLOCK_TOKENS] * BLOCK_TOKENS
            first, last = (upload(at[rows], device)[:, None, :, None] for at in (oldest_by_row, batch.positions))
            key_at = upload(positions, device)[:, None, None, :]
            visible = (first <= key_at) & (key_at <= last)
            groups.append(_Group(upload(rows, device), upload(slots + stored % BLOCK_TOKENS, device), visible))
    return groups


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
    chunks, heads, queries, _ = query.shape
    if spec.softcap is not None or spec.sinks is not None or spec.key_width != spec.value_width:
        size = max(1, _SCORES // (chunks * heads * key.shape[2]))
        tiles = zip(query.split(size, 2), visible.split(size, 2), strict=True)
        return torch.cat([_by_scores(tile, key, value, seen, spec) for tile, seen in tiles], 2)
    with sdpa_kernel(_BACK_ENDS):
        if queries == 1:
            # Heads that share keys go in as queries of one head, which spares a copy of the keys.
            folded = query.reshape(chunks, spec.heads, -1, spec.key_width)
            output = scaled_dot_product_attention(folded, key, value, visible, scale=spec.scale)
            return output.reshape(chunks, heads, 1, -1)
        key, value = key.repeat_interleave(heads // spec.heads, 1), value.repeat_interleave(heads // spec.heads, 1)
        return scaled_dot_product_attention(query, key, value, visible, scale=spec.scale)


def _by_scores(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
    chunks, heads, queries, _ = query.shape
    scores = query.reshape(chunks, spec.heads, -1, spec.key_width) @ key.mT
    scores = scores.view(chunks, heads, queries, -1).float() * spec.scale
    if spec.softcap is not None:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks.float().view(1, -1, 1, 1).expand(chunks, -1, queries, 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(chunks, spec.heads, -1, key.shape[2]) @ value).view(chunks, heads, queries, -1)
