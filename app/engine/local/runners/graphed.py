"""Replays a CUDA graph for a step in which every row decodes. Launching its kernels from Python takes several times
as long as running them."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ....model.spec import ModelSpec
from ...protocol import BEFORE_NORM
from ..kernels.batch import DeviceBatch, Indices, PackedBatch, upload
from ..sequence import Sequence
from ..step import BLOCK_TOKENS, Step
from .base import StepOutput
from .forward import Forward, Pass
from .packed import PackedRunner

# A step is padded to the next of these sizes. Past the last, launches no longer take most of its time.
_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_FEWEST_ROWS = 4  # as many as the parity check decodes together
_TABLE_BLOCKS = 2**20  # of all rows together
_ROW_FIELDS = DeviceBatch._fields[:-1]

Replay = Callable[[], None]


class Capture(Protocol):
    def __call__(self, compute: Callable[[], Pass]) -> tuple[Replay, Pass]:
        """Runs `compute` once, then records it. A replay writes its results to the same tensors again."""


class CudaCapture:
    """Its graphs share their working memory, so the results of one last until any is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, compute: Callable[[], Pass]) -> tuple[Replay, Pass]:
        torch.cuda.synchronize(self._stream.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            compute()  # compiles kernels, and makes whatever is made on first use
            # A model that waits for the device cannot be recorded, and a recording that fails can spoil later calls.
            torch.cuda.set_sync_debug_mode("error")
            try:
                compute()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = compute()
        return graph.replay, result


def capture_on(forward: Forward) -> Callable[[], Capture] | None:
    """A graph holds the work of one card, with no layer that accelerate moves to it."""
    moved = any(hasattr(module, "_hf_hook") for module in forward.called)
    return (lambda: CudaCapture(forward.device)) if forward.device.type == "cuda" and not moved else None


@dataclass
class _Graph:
    replay: Replay
    batch: PackedBatch  # keeps alive the indices that kernels derived from it
    states: dict[int, Tensor]
    logits: Tensor


class GraphedRunner:
    """Each graph reads its step from one buffer, and keeps the states of every layer, which costs no work.

    Rows of padding decode the first token of a spare block and a spare slot, which no sequence is given.
    """

    def __init__(self, forward: Forward, packed: PackedRunner, new_capture: Callable[[], Capture], rows: int) -> None:
        self._packed = packed
        self._new_capture = new_capture
        self._layers = sorted({*forward.layers, forward.depth, *([BEFORE_NORM] if forward.final_norm else [])})
        largest = min(max(rows, _FEWEST_ROWS), _BUCKETS[-1])
        self._sizes = [largest, *(size for size in reversed(_BUCKETS) if size < largest)]  # the rest fit in its memory
        self._buffer = torch.zeros(len(_ROW_FIELDS) * largest + 1 + _TABLE_BLOCKS, dtype=torch.long).to(forward.device)

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        self._graphs: dict[int, _Graph] = {}
        self._spare_block, self._spare_slot = blocks, slots
        self._packed.allocate(spec, blocks + 1, slots + 1)
        self._packed.copy(Step([], slot_copies={self._spare_slot: None}))
        capture = self._new_capture()
        self._graphs = {size: self._record(size, capture) for size in self._sizes}

    def run(self, step: Step) -> StepOutput:
        rows = len(step.chunks)
        if step.tokens > rows or rows > self._sizes[0] or sum(len(each.blocks) for each in step.chunks) > _TABLE_BLOCKS:
            return self._packed.run(step)
        self._packed.copy(step)
        batch, size = PackedBatch.of(step), min(size for size in self._sizes if size >= rows)
        self._load(self._padded(batch, size))
        graph = self._graphs[size]
        graph.replay()
        states = {layer: _chosen(graph.states[layer], batch.state_rows) for layer in step.layers}
        return StepOutput(states, [_chosen(graph.logits, batch.logit_rows)])

    def retain(self, running: Container[Sequence]) -> None:
        self._packed.retain(running)

    def _record(self, size: int, capture: Capture) -> _Graph:
        batch = self._padded(PackedBatch(*[np.empty(0, np.int64)] * 10), size)
        self._load(batch)
        parts = self._buffer.tensor_split([size * (field + 1) for field in range(len(_ROW_FIELDS))])
        batch.once(self._buffer.device, lambda: DeviceBatch(*parts))  # where `batch.on` will find them
        replay, result = capture(lambda: self._packed.compute(batch, self._layers, None))
        return _Graph(replay, batch, {layer: state[0] for layer, state in result.states.items()}, next(result.logits))

    def _padded(self, batch: PackedBatch, size: int) -> PackedBatch:
        def filled(values: Indices, filler: int) -> Indices:
            return np.concatenate([values, np.full(size - len(values), filler)])

        return PackedBatch(
            tokens=filled(batch.tokens, 0),
            positions=filled(batch.positions, 0),
            table_starts=filled(batch.table_starts, len(batch.table)),
            slots=filled(batch.slots, self._spare_block * BLOCK_TOKENS),
            first_rows=np.arange(size),
            counts=filled(batch.counts, 1),
            state_slots=filled(batch.state_slots, self._spare_slot),
            table=np.append(batch.table, self._spare_block),
            state_rows=batch.state_rows,
            logit_rows=batch.logit_rows,
        )

    def _load(self, batch: PackedBatch) -> None:
        indices = np.concatenate([getattr(batch, name) for name in DeviceBatch._fields])
        self._buffer[: len(indices)].copy_(torch.from_numpy(indices), non_blocking=True)


def _chosen(tensor: Tensor, rows: Indices) -> Tensor:
    """`rows` rise, so they are the first ones if the last is in its place."""
    return tensor[: len(rows)] if not len(rows) or rows[-1] < len(rows) else tensor[upload(rows, tensor.device)]
