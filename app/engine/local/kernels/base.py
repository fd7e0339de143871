"""The operations that each set of kernels gives. Tensors have the step's tokens first."""

from typing import Protocol

from torch import Tensor, nn

from ....model.spec import AttentionSpec, RecurrentSpec
from .batch import PackedBatch


class KVStore(Protocol):
    """One layer's keys and values, on that layer's device."""

    @property
    def by_block(self) -> list[Tensor]:
        """All its memory, as tensors with one row for each block."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, spec: AttentionSpec) -> Tensor:
        """Stores all the step's keys and values, and only then attends. Each is [tokens, heads, head width]."""


class Kernels(Protocol):
    """The recurrent operations start each chunk from its row of `states`, and leave the chunk's end there."""

    def take_weights(self, model: nn.Module, called: list[nn.Module]) -> None:
        """May put products of its own in the modules that a forward calls, and spoil the model for other uses."""

    def kv_store(self, spec: AttentionSpec, blocks: int) -> KVStore: ...

    def state_store(self, spec: RecurrentSpec, slots: int) -> Tensor:
        """[slots, *spec.shape] in float32. How a slot's values are ordered is the kernels' own affair."""

    def convolve(
        self, states: Tensor, batch: PackedBatch, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
    ) -> Tensor:
        """A causal convolution of each channel by itself. `weight` is [channels, taps], the oldest tap first."""

    def recur(
        self,
        states: Tensor,
        batch: PackedBatch,
        value: Tensor,
        query: Tensor,
        key: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        """Each head keeps a [key width, value width] memory S. For each token, in float32:

            S *= exp(log_decay);  S += outer(key, beta * (value - key @ S));  output = query @ S

        With no `beta`, as in Mamba 2, the value goes in as it is. Neighbouring heads may share a query and a key.
        """

    def scan(
        self,
        states: Tensor,
        batch: PackedBatch,
        value: Tensor,
        query: Tensor,
        key: Tensor,
        steps: Tensor,
        rates: Tensor,
    ) -> Tensor:
        """Mamba's [channels, key width] memory:  S = S * exp(steps * rates) + outer(value, key);  output = S @ query"""
