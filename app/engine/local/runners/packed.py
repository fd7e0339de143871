"""The transformers model itself, run over packed tokens with our kernels and our stores."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from ....model.spec import AttentionSpec, ModelSpec
from ..kernels.base import Kernels, KVStore
from ..kernels.batch import PackedBatch, copy_rows
from ..sequence import Sequence
from ..step import Step
from .base import StepOutput, Unsupported
from .forward import Forward, Pass
from .mixing import Operation, Unmixed, divert, mixed_by

_NAME = "lasttoken"


class PackedRunner:
    def __init__(self, forward: Forward, kernels: Kernels) -> None:
        self._forward = forward
        self._kernels = kernels
        kernels.take_weights(forward.model, forward.called)
        divert(forward, _NAME)

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        self._attention: list[tuple[KVStore, AttentionSpec]] = []
        self._stores: dict[int, KVStore] = {}
        self._states: list[Tensor] = []
        for index, layer in enumerate(spec.layers):
            if not isinstance(layer, AttentionSpec):
                self._states.append(self._kernels.state_store(layer, slots))
                continue
            if layer.shares is None:
                self._stores[index] = self._kernels.kv_store(layer, blocks)
            self._attention.append((self._stores[index if layer.shares is None else layer.shares], layer))

    def run(self, step: Step) -> StepOutput:
        self.copy(step)
        batch = PackedBatch.of(step)
        # On the CPU, indices serve for a tensor on any device.
        result = self.compute(batch, step.layers, torch.from_numpy(batch.logit_rows))
        rows = torch.from_numpy(batch.state_rows)
        return StepOutput({layer: state[0, rows] for layer, state in result.states.items()}, _later(result.logits))

    def copy(self, step: Step) -> None:
        copy_rows([blocks for store in self._stores.values() for blocks in store.by_block], step.block_copies)
        copy_rows(self._states, step.slot_copies)

    def compute(self, batch: PackedBatch, layers: list[int], logits_at: Tensor | None) -> Pass:
        self._batch = batch
        self._next_attention, self._next_states = iter(self._attention), iter(self._states)
        on_device = batch.on(self._forward.device)
        inputs = {"position_ids": on_device.positions[None]} if self._attention else {}
        with mixed_by(self):
            result = self._forward(layers, logits_at, input_ids=on_device.tokens[None], use_cache=False, **inputs)
        if next(self._next_attention, None) or next(self._next_states, None) is not None:
            raise Unsupported("the model's layers differ from one step to the next")
        return result

    def retain(self, running: Container[Sequence]) -> None:
        """The scheduler knows whose each block is."""

    @property
    def positions(self) -> Tensor:
        return self._batch.on(self._forward.device).positions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        if mask is not None:
            raise Unsupported("it builds a mask of its own")
        store, spec = next(self._next_attention)
        return store.attend(query, key, value, self._batch, spec)

    def carry(self, operation: Operation, shape: tuple[int, ...], inputs: Tensor, *arguments: Any) -> Tensor:
        return getattr(self._kernels, operation)(next(self._next_states), self._batch, inputs, *arguments)


def _later(slices: Iterator[Tensor]) -> Iterator[Tensor]:
    """Each slice of logits after the first passes through the model again, when the step's own forward is over."""
    while True:
        with mixed_by(Unmixed()):
            logits = next(slices, None)
        if logits is None:
            return
        yield logits
