"""The operations in plain torch calls, for any device. The other kernels leave to these what they do not cover."""

import torch
from torch import Tensor, nn

from .....model.spec import AttentionSpec, RecurrentSpec
from ..base import KVStore
from . import recurrent
from .attention import TorchStore


class TorchKernels:
    convolve = staticmethod(recurrent.convolve)
    recur = staticmethod(recurrent.recur)
    scan = staticmethod(recurrent.scan)

    def take_weights(self, model: nn.Module, called: list[nn.Module]) -> None:
        """The model's own products serve."""

    def kv_store(self, spec: AttentionSpec, blocks: int) -> KVStore:
        return TorchStore(spec, blocks)

    def state_store(self, spec: RecurrentSpec, slots: int) -> Tensor:
        return torch.empty(slots, *spec.shape, dtype=torch.float32, device=spec.device)
