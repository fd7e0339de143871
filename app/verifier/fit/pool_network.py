"""A gated pool as the training loop sees it. A batch names its rows, and their tokens come from the disk."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ...training.data import Batch
from ..running import GATE_LIMIT, Pooling
from .pools import TokenPool
from .tokens import TokenStates

# The values start as a tuned regression, and would overfit long before the gate is learnt if they moved as fast.
_PACE = (0.1, 1.0)


class PoolNetwork(nn.Module):
    """It starts as the mean pool `start`, and learns from every prefix of an answer under the answer's label."""

    loss_weights: ClassVar = {"l_prefix": 1.0, "l_final": 1.0}
    mean: Tensor
    scale: Tensor
    start: Tensor
    start_bias: Tensor
    pace: Tensor

    def __init__(
        self,
        pooling: Pooling,
        start: TokenPool,
        spreads: Mapping[int, tuple[Tensor, Tensor]],
        tokens: TokenStates,
        share_right: float,
    ) -> None:
        super().__init__()
        self.pooling, self.layers, self._tokens = pooling, list(spreads), tokens
        # Training batches are balanced and validation is not; with this shift the same weights suit both.
        self.balanced_shift = math.log((1 - share_right) / share_right)
        mean, scale = (torch.stack(each)[..., None] for each in zip(*spreads.values(), strict=True))
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.register_buffer("start", torch.zeros(len(self.layers), tokens.width, 2))
        self.register_buffer("start_bias", torch.tensor([float(start.bias[0]), 0]))
        self.register_buffer("pace", torch.tensor(_PACE))
        for layer, matrix in start.weights.items():
            self.start[self.layers.index(layer), :, :1] = torch.from_numpy(matrix)
        self.weight = nn.Parameter(torch.zeros_like(self.start))  # on standardised states
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, batch: Batch) -> Batch:
        rows, labels = batch["row"].tolist(), batch["label"].float()
        sizes, device = self._tokens.sizes[rows].tolist(), labels.device
        with torch.autocast(device.type, enabled=False):  # raw states are too far from zero for 16 bits
            weight, bias = self._raw()
            parts = (self._tokens.read(layer, rows).to(device) @ weight[at] for at, layer in enumerate(self.layers))
            readings = [self._tokens.counted(row) for row in sum(parts, bias).split(sizes)]
        lengths = torch.tensor(list(map(len, readings)), device=device)
        values, gates = pad_sequence(readings, batch_first=True).unbind(2)
        gates = gates.clamp(-GATE_LIMIT, GATE_LIMIT)
        weights = gates.sigmoid() if self.pooling == "gate" else gates.exp()
        logits = (weights * values).cumsum(1) / weights.cumsum(1) + (self.balanced_shift if self.training else 0)
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels[:, None].expand_as(logits), reduction="none"
        )
        inside = torch.arange(logits.shape[1], device=device) < lengths[:, None]
        last = torch.arange(len(rows), device=device), lengths - 1
        return {
            "l_prefix": ((losses * inside).sum(1) / lengths).mean(),
            "l_final": losses[last].mean(),
            "scores": logits[last].sigmoid(),
        }

    def pool(self) -> TokenPool:
        weight, bias = (each.detach().cpu().numpy() for each in self._raw())
        return TokenPool(self.pooling, dict(zip(self.layers, weight, strict=True)), bias)

    def _raw(self) -> tuple[Tensor, Tensor]:
        """With the standardisation folded in, so that it costs nothing per token."""
        learnt = self.weight * self.pace / self.scale
        return self.start + learnt, self.start_bias + self.bias - (learnt * self.mean).sum((0, 1))
