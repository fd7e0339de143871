"""The head as the training loop sees it, with its five losses.

- `l_binary` is the cross-entropy, and `l_confidence` the Brier score.
- `l_margin`: a right answer's logit leads a wrong one's to the same question by `MARGIN`.
- `l_hard_neg`: the cross-entropy on the highest-scoring quarter of the wrong answers.
- `l_consist`: the variance between the sub-scores, under different dropout.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...training.data import Batch
from ..heads import Head

SUB_SCORES = 4
MARGIN = 1.0  # in logits


class VerifierNetwork(nn.Module):
    """Several sub-scores, each a linear term plus a ReLU layer's if there are `units`. The logit is their mean.

    It starts as `start`, a linear head. Dropout shows each sub-score other features, which `l_consist` works against.
    """

    loss_weights: ClassVar = {
        "l_binary": 1.0,
        "l_margin": 0.3,
        "l_hard_neg": 0.2,
        "l_consist": 0.1,
        "l_confidence": 0.1,
    }
    loss_thresholds: ClassVar = {
        "l_binary": 0.5,
        "l_margin": 0.5,
        "l_hard_neg": 1.5,
        "l_consist": 0.05,
        "l_confidence": 0.2,
    }
    mean: Tensor
    scale: Tensor

    def __init__(self, start: Head, share_right: float, units: int, dropout: float, seed: int) -> None:
        super().__init__()
        width = len(start.weight)
        self.dropout = dropout
        # Training batches are balanced and validation is not; with this shift the same weights suit both.
        self.balanced_shift = math.log((1 - share_right) / share_right)
        self.register_buffer("mean", torch.tensor(start.mean))
        self.register_buffer("scale", torch.tensor(start.scale))
        self.weight = nn.Parameter(torch.tensor(start.weight).repeat(SUB_SCORES, 1))
        self.bias = nn.Parameter(torch.tensor(start.bias).repeat(SUB_SCORES))
        random = torch.Generator().manual_seed(seed)
        self.hidden_weight = nn.Parameter(torch.randn(width, units, generator=random) / width**0.5, bool(units))
        self.hidden_bias = nn.Parameter(torch.zeros(units), bool(units))
        self.output_weight = nn.Parameter(torch.zeros(units, SUB_SCORES), bool(units))

    def forward(self, batch: Batch) -> Batch:
        sub_logits = self.sub_logits(batch["state"]).float() + (self.balanced_shift if self.training else 0)
        logits, labels, groups = sub_logits.mean(1), batch["label"].float(), batch["group"]
        scores = logits.sigmoid()
        pairs = (groups[:, None] == groups) & (labels[:, None] > labels)
        shortfall = (MARGIN - (logits[:, None] - logits)).relu()
        negatives = logits[labels == 0]
        hardest = negatives.topk(-(-len(negatives) // 4)).values
        return {
            "l_binary": functional.binary_cross_entropy_with_logits(logits, labels),
            "l_margin": (shortfall * pairs).sum() / pairs.sum().clamp(min=1),
            "l_hard_neg": functional.softplus(hardest).sum() / max(1, len(hardest)),
            "l_consist": sub_logits.sigmoid().var(1).mean(),
            "l_confidence": (scores - labels).square().mean(),
            "scores": scores,
        }

    def sub_logits(self, states: Tensor) -> Tensor:
        standard = (states - self.mean) / self.scale
        views = standard[:, None].expand(-1, SUB_SCORES, -1)
        if self.training:  # torch's own dropout takes several times as long to draw on a CPU
            views = views * torch.rand(views.shape, device=views.device).ge_(self.dropout).div_(1 - self.dropout)
        hidden = (views[:, 0] @ self.hidden_weight + self.hidden_bias).relu()
        return (views * self.weight).sum(2) + hidden @ self.output_weight + self.bias

    def head(self) -> Head:
        """The mean of the sub-scores, as one head."""
        parts = (
            self.mean,
            self.scale,
            self.weight.mean(0),
            self.hidden_weight,
            self.hidden_bias,
            self.output_weight.mean(1),
            self.bias.mean(0, keepdim=True),
        )
        return Head(*(part.detach().cpu().numpy().copy() for part in parts))
