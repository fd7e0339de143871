"""The compiled kernels as parts of any transformers model."""

from typing import Any

import torch
from torch import Tensor, nn

from .....model.spec import AttentionSpec, RecurrentSpec
from ..base import KVStore
from ..torch import TorchKernels
from . import recurrent
from .layers import pack_experts, pack_linear
from .simd import LANES
from .store import CompiledStore
from .tiles import PANEL, aligned


class CpuKernels(TorchKernels):
    def __init__(self, int8: bool = False) -> None:
        self._int8 = int8

    def take_weights(self, model: nn.Module, called: list[nn.Module]) -> None:
        # A layer that is never called may still have its weight read.
        for module in called:
            pack_linear(module, self._int8)
            pack_experts(module, self._int8)
        for parameter in model.parameters():
            if not parameter.untyped_storage().resizable():  # a view of the mapped checkpoint, which can then go
                parameter.data = parameter.data.clone()

    def kv_store(self, spec: AttentionSpec, blocks: int) -> KVStore:
        plain = not (spec.softcap or spec.chunk or spec.latent) and spec.sinks is None
        fits = plain and spec.key_width == spec.value_width and spec.key_width % PANEL == 0
        return CompiledStore(spec, blocks) if fits else super().kv_store(spec, blocks)

    def state_store(self, spec: RecurrentSpec, slots: int) -> Tensor:
        return torch.from_numpy(aligned(slots, *spec.shape))

    @staticmethod
    def convolve(states: Tensor, *arguments: Any) -> Tensor:
        return (TorchKernels if states.shape[2] % LANES else recurrent).convolve(states, *arguments)

    @staticmethod
    def recur(states: Tensor, *arguments: Any) -> Tensor:
        fits = states.shape[2] % LANES == 0 and states.shape[3] % PANEL == 0
        return (recurrent if fits else TorchKernels).recur(states, *arguments)
