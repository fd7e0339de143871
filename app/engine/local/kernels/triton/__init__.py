"""The operations as Triton kernels, for NVIDIA GPUs. With TRITON_INTERPRET=1 they run, slowly, on a CPU.

They find a step's positions, blocks and slots on the device alone, so a CUDA graph can replay them for another step.
"""

from torch import nn

from .....model.spec import AttentionSpec
from ..base import KVStore
from ..torch import TorchKernels
from . import norm, recurrent
from .launch import INTERPRETED
from .store import TritonStore, check_long_context

__all__ = ["INTERPRETED", "TritonKernels"]


class TritonKernels(TorchKernels):
    convolve = staticmethod(recurrent.convolve)
    recur = staticmethod(recurrent.recur)
    scan = staticmethod(recurrent.scan)

    def __init__(self) -> None:
        self._checked: set[tuple[object, ...]] = set()

    def take_weights(self, model: nn.Module, called: list[nn.Module]) -> None:
        for module in called:
            norm.fuse(module)

    def kv_store(self, spec: AttentionSpec, blocks: int) -> KVStore:
        shape = spec.device, spec.query_heads, spec.heads, spec.key_width, spec.value_width
        if shape not in self._checked:
            check_long_context(spec)
            self._checked.add(shape)
        return TritonStore(spec, blocks)
