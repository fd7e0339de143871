"""A small conditional masked-diffusion model. Place 0 is a text's last token, since a state knows that one best."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..training.data import Batch

NO_TOKEN = -1  # the id of a place before the text's start; predicting it is how a length is recovered
_HEAD_WIDTH = 32
_MAX_COMPONENTS = 1024
_ROWS_TO_WHITEN_BY = 65536
_ROWS_PER_DECODE = 128
_SHRINKAGE = 0.01  # of the mean variance, added to each direction's before whitening
_STATE_DROPOUT = 0.15
_FEATURE_DROPOUT = 0.1
_FEATURES_PER_WIDTH = 3
_FULLY_MASKED = 0.5  # the share of training rows; the others get a uniform masking rate
_TOKEN_GAIN = 8  # the table is scaled for logits, too faint for an input


@dataclass(frozen=True)
class Shape:
    state_width: int
    places: int
    classes: int  # the tokens seen in training
    width: int
    layers: int


def from_the_end(token_ids: Tensor, padding_mask: Tensor) -> Tensor:
    """Right-padded ids as [rows, places], last token first."""
    source = (~padding_mask).sum(dim=1, keepdim=True) - 1 - torch.arange(token_ids.shape[1])
    return token_ids.gather(1, source.clamp(min=0)).masked_fill(source < 0, NO_TOKEN)


class Block(nn.Module):
    """Self-attention and an MLP, each behind a layer norm whose scale and shift come from the state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 4 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, hidden: Tensor, summary: Tensor) -> Tensor:
        modulation = self.modulation(summary)[:, None].chunk(4, dim=-1)
        qkv = self.qkv(_adaptive_norm(hidden, *modulation[:2])).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = (query @ key.mT / math.sqrt(_HEAD_WIDTH)).softmax(dim=-1) @ value
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(_adaptive_norm(hidden, *modulation[2:]))


def _adaptive_norm(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(hidden, hidden.shape[-1:]), 1 + scale)


class Network(nn.Module):
    vocabulary: Tensor  # [classes], each class's token id, ascending
    frequency: Tensor  # [classes], its share of the training places
    mean: Tensor
    whitening: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, components = shape.width, min(shape.state_width, _MAX_COMPONENTS)
        self.register_buffer("vocabulary", torch.zeros(shape.classes, dtype=torch.int64))
        self.register_buffer("frequency", torch.zeros(shape.classes))
        self.register_buffer("mean", torch.zeros(shape.state_width))
        self.register_buffer("whitening", torch.zeros(shape.state_width, components))
        self.dropout = nn.Dropout(_STATE_DROPOUT)
        self.features = nn.Sequential(
            nn.Linear(components, _FEATURES_PER_WIDTH * width), nn.GELU(), nn.Dropout(_FEATURE_DROPOUT)
        )
        # One view of the state for each place, and one more for the layer norms.
        self.views = nn.Linear(components + _FEATURES_PER_WIDTH * width, (shape.places + 1) * width)
        self.tokens = nn.Parameter(0.02 * torch.randn(shape.classes, width))  # read and written through one table
        self.places = nn.Parameter(0.5 * torch.randn(shape.places, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(width)

    @classmethod
    def fitted_to(cls, states: Tensor, tokens: Tensor, width: int, layers: int) -> Self:
        """Untrained, but for the training set's vocabulary and the statistics of its states."""
        vocabulary, counts = tokens.unique(return_counts=True)
        network = cls(Shape(states.shape[1], tokens.shape[1], len(vocabulary), width, layers))
        network.vocabulary, network.frequency = vocabulary, counts / counts.sum()
        # A last layer spends its variance on the next token; the earlier tokens lie in its faint directions.
        sample = states[:: -(-len(states) // _ROWS_TO_WHITEN_BY)].double()
        variances, directions = torch.linalg.eigh(torch.atleast_2d(sample.T.cov(correction=0)))
        scaled = directions / (variances + _SHRINKAGE * variances.mean() + 1e-12).sqrt()
        network.mean.copy_(sample.mean(dim=0))
        network.whitening.copy_(scaled[:, -network.whitening.shape[1] :])
        return network

    def whiten(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return (states - self.mean) @ self.whitening

    def forward(self, batch: Batch) -> Batch:
        """Cross-entropy of the masked places, as a share of a uniform guess's. Evaluation masks every place."""
        classes = torch.searchsorted(self.vocabulary, batch["tokens"]).clamp(max=self.shape.classes - 1)
        masked = torch.ones_like(classes, dtype=torch.bool)
        if self.training:
            rate = torch.rand(len(classes), 1, device=classes.device) / (1 - _FULLY_MASKED)
            draws = torch.rand(classes.shape, device=classes.device)
            masked = (draws < rate) | (draws == draws.amin(dim=1, keepdim=True))
        scored = masked & (self.vocabulary[classes] == batch["tokens"])
        hidden, targets = self._encode(self._views(batch["embedding"]), classes, masked)[scored], classes[scored]
        if self.training:
            # A softmax over the batch's own tokens, corrected for their chance of being in it, costs far less.
            present, targets = targets.unique(return_inverse=True)
            frequency = self.frequency[present]
            prior = (frequency / (1 - (1 - frequency.double()) ** len(targets))).log().float()
            logits = functional.linear(hidden, self.tokens[present], prior)
        else:
            logits = self._logits(hidden)
        loss = functional.cross_entropy(logits, targets, reduction="sum") / max(1, len(targets))
        return {"l_tokens": loss / math.log(self.shape.classes + 1)}

    @torch.no_grad()
    def decode(self, states: Tensor, steps: int) -> Tensor:
        """Token ids, last first. Starts fully masked, and each step fixes its share of the places, surest first."""
        parts = states.split(_ROWS_PER_DECODE)
        return torch.cat([self._decode(part.to(self.mean.device), steps).cpu() for part in parts])

    def _decode(self, states: Tensor, steps: int) -> Tensor:
        views = self._views(states)
        classes = states.new_zeros(len(states), self.shape.places, dtype=torch.int64)
        masked = torch.ones_like(classes, dtype=torch.bool)
        for share in torch.arange(self.shape.places).tensor_split(steps):
            sureness = states.new_full(classes.shape, -1)
            probabilities = self._logits(self._encode(views, classes, masked)[masked]).softmax(dim=-1)
            sureness[masked], classes[masked] = probabilities.max(dim=-1)
            masked.scatter_(1, sureness.topk(len(share)).indices, False)
        return self.vocabulary[classes]

    def _views(self, states: Tensor) -> Tensor:
        white = self.dropout(self.whiten(states))
        return self.views(torch.cat([white, self.features(white)], dim=1)).unflatten(1, (-1, self.shape.width))

    def _encode(self, views: Tensor, classes: Tensor, masked: Tensor) -> Tensor:
        known = functional.embedding(classes, self.tokens) * ~masked[..., None]
        hidden, summary = views[:, 1:] + self.places + _TOKEN_GAIN * known, functional.silu(views[:, 0])
        for block in self.blocks:
            hidden = block(hidden, summary)
        return self.norm(hidden)

    def _logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.tokens, self.frequency.log())
