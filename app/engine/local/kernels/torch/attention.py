"""Attention over the KV store in plain torch calls, for any device."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...scheduling.blocks import BLOCK_TOKENS
from ..batch import Indices, PackedBatch

_GATHERED_TOKENS = 2**16  # bounds the copy of keys and values that one group makes


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer's attention differs from the plain kind."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # one logit per head, with no value behind it


@dataclass
class _Group:
    """Chunks of similar shape. Padding repeats a chunk's own last row and slot, so no stale memory is read."""

    rows: Tensor  # [chunks, queries]
    slots: Tensor  # [chunks, keys]
    visible: Tensor  # [chunks, 1, queries, keys]


class Layout:
    """A batch's indices, made once for each device and window that asks, and shared by the layers."""

    def __init__(self, batch: PackedBatch) -> None:
        self.batch = batch
        self._made: dict[tuple[torch.device, int | None], tuple[Tensor, list[_Group]]] = {}

    def on(self, device: torch.device, window: int | None) -> tuple[Tensor, list[_Group]]:
        if (device, window) not in self._made:
            self._made[device, window] = upload(self.batch.slots, device), self._groups(device, window)
        return self._made[device, window]

    def _groups(self, device: torch.device, window: int | None) -> list[_Group]:
        batch = self.batch
        starts = batch.positions[batch.first_rows]
        oldest = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
        spans = starts + batch.counts - oldest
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
                query_at = upload(batch.positions[rows], device)[:, None, :, None]
                key_at = upload(positions, device)[:, None, None, :]
                visible = (key_at <= query_at) & (key_at > query_at - window) if window else key_at <= query_at
                groups.append(_Group(upload(rows, device), upload(slots + stored % BLOCK_TOKENS, device), visible))
        return groups


def upload(indices: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, non_blocking=True)


class TorchStore:
    """One layer's keys and values, on that layer's device."""

    def __init__(self, blocks: int, key: Tensor, value: Tensor) -> None:
        self._keys = key.new_empty(blocks * BLOCK_TOKENS, *key.shape[1:])
        self._values = value.new_empty(blocks * BLOCK_TOKENS, *value.shape[1:])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, variant: AttentionSpec) -> Tensor:
        """Stores this step's keys and values, then attends. Every tensor is [tokens, heads, head width]."""
        slots, groups = layout.on(query.device, variant.window)
        self._keys[slots], self._values[slots] = key, value
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for group in groups:
            gathered = (query[group.rows], self._keys[group.slots], self._values[group.slots])
            queries, keys, values = (tensor.transpose(1, 2) for tensor in gathered)
            output[group.rows] = _attend(queries, keys, values, group.visible, variant).transpose(1, 2)
        return output


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, variant: AttentionSpec) -> Tensor:
    chunks, heads, queries, _ = query.shape
    sharing = heads // key.shape[1]
    plain = variant.softcap is None and variant.sinks is None
    if plain and queries == 1:
        # Heads that share keys go in as queries of one head, which spares a copy of the keys.
        folded = query.reshape(chunks, key.shape[1], sharing, -1)
        output = scaled_dot_product_attention(folded, key, value, visible, scale=variant.scale)
        return output.reshape(chunks, heads, 1, -1)
    key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    if plain:
        return scaled_dot_product_attention(query, key, value, visible, scale=variant.scale)

    scores = (query @ key.mT).float() * variant.scale
    if variant.softcap is not None:
        scores = (scores / variant.softcap).tanh() * variant.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks.float().view(1, -1, 1, 1).expand(chunks, -1, queries, 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
