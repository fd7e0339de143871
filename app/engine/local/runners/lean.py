"""The packed runner for Llama-like models and Qwen3.5 on a CPU: no Python between the products."""

import math
from collections.abc import Container

import numpy as np
import torch
from numpy.typing import NDArray

from ....model.spec import AttentionSpec, ModelSpec, RecurrentSpec
from ..kernels.batch import PackedBatch, copy_rows
from ..kernels.cpu import attention, hybrid, products
from ..kernels.cpu.attention import NO_WINDOW
from ..kernels.cpu.attention_plan import plan_attention
from ..kernels.cpu.lean_step import Inputs, Memory, Work, lean_step
from ..kernels.cpu.packing import unpacked_rows
from ..kernels.cpu.recurrent import Chunks
from ..kernels.cpu.team import team_size
from ..kernels.cpu.tiles import ROWS, Buffers, aligned, as_tensor, element_type, elements, round_up
from ..sequence import Sequence
from ..step import BLOCK_TOKENS, Step
from .base import StepOutput
from .lean_outline import Outline
from .lean_weights import take_weights


class LeanRunner:
    def __init__(self, outline: Outline, tensors: dict[str, torch.Tensor]) -> None:
        self.outline = outline
        self._dtype = element_type(outline.dtype)
        self._vocabulary = outline.parameters["model.embed_tokens.weight"][0][0]
        self._threads = team_size()
        self._embeddings, self._model, self._hybrid = take_weights(outline, tensors)
        self._buffer = Buffers()

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        model = self._model
        model.windows[:] = [layer.window or NO_WINDOW for layer in spec.layers if isinstance(layer, AttentionSpec)]
        self._store = aligned(len(model.windows), blocks, model.heads.block_elements, dtype=self._dtype)
        self._scratch = attention.scratch(self._threads, model.heads, blocks * BLOCK_TOKENS, self._dtype)
        # A delta net has two states: its convolution's window, and then its memory.
        shapes = [layer.shape for layer in spec.layers if isinstance(layer, RecurrentSpec)]
        self._states = [aligned(len(shapes) // 2, slots, *shape) for shape in shapes[:2]]

    def retain(self, running: Container[Sequence]) -> None:
        """The scheduler knows whose each block is."""

    def run(self, step: Step) -> StepOutput:
        if step.block_copies:
            copy_rows([as_tensor(self._store).transpose(0, 1)], step.block_copies)
        if step.slot_copies:
            copy_rows([layer for states in self._states for layer in as_tensor(states)], step.slot_copies)
        batch, layers = PackedBatch.of(step), step.layers
        memory = self._memory(batch, len(layers))
        model = self._model._replace(embeddings=self._embedded(batch.tokens))
        lean_step(self._threads, Work(model, self._inputs(batch, layers), memory, self._hybrid_part(batch)))
        states = dict(zip(layers, torch.from_numpy(memory.states), strict=True))
        return StepOutput(states, [torch.from_numpy(memory.logits[:, : self._vocabulary])])

    def _embedded(self, tokens: NDArray) -> NDArray:
        """The step's own rows, so that the whole table can stay as narrow as it is stored."""
        table, scale = self._embeddings, self.outline.embedding_scale
        rows = unpacked_rows(self._model.head, tokens) if table is None else table[torch.from_numpy(tokens)]
        rows = rows.to(self.outline.dtype)
        return elements(rows if scale == 1 else rows * scale)

    def _inputs(self, batch: PackedBatch, layers: list[int]) -> Inputs:
        cos, sin = map(elements, self.outline.rotary(torch.from_numpy(batch.positions)))
        used, sharing = (
            np.union1d(batch.state_rows, batch.logit_rows),
            self._model.heads.queries // self._model.heads.keys,
        )
        every = plan_attention(batch, np.arange(len(batch.tokens)), sharing, self._threads)
        state_places = np.full(len(self._model.attends) + 2, -1)
        state_places[layers] = range(len(layers))
        return Inputs(
            tokens=np.arange(len(batch.tokens)),
            slots=batch.slots,
            cos=cos,
            sin=sin,
            every=every,
            used=every if len(used) == len(every.rows) else plan_attention(batch, used, sharing, self._threads),
            state_rows=batch.state_rows,
            states_in_used=used.searchsorted(batch.state_rows),
            logits_in_used=used.searchsorted(batch.logit_rows),
            state_places=state_places,
        )

    def _memory(self, batch: PackedBatch, layers: int) -> Memory:
        model, rows, scored = self._model, round_up(len(batch.tokens), ROWS), len(batch.logit_rows)
        width, inner, columns = len(model.final_norm), model.gate_up.biases.shape[1] // 2, model.head.biases.shape[1]
        widest = max(width, model.qkv.biases.shape[1], self._hybrid.qkv.biases.shape[1] if self._hybrid else 0)
        return Memory(
            store=self._store,
            residual=self._buffer("residual", rows * width),
            used_residual=self._buffer("used_residual", rows * width),
            qkv=self._buffer("qkv", rows * widest),
            narrow=self._buffer("narrow", rows * widest, self._dtype),
            gated=self._buffer("gated", rows * inner, self._dtype),
            for_products=products.scratch(self._threads, rows, max(widest, inner), self._buffer),
            for_attention=self._scratch,
            states=np.empty((layers, len(batch.state_rows), width), np.float32),
            logits=self._buffer("logits", scored * columns).reshape(scored, columns),
        )

    def _hybrid_part(self, batch: PackedBatch) -> hybrid.Hybrid | None:
        if not (weights := self._hybrid):
            return None
        rows, (windows, memories) = round_up(len(batch.tokens), ROWS), self._states
        channels, (heads, key_width, width) = windows.shape[3], memories.shape[2:]

        def buffer(name: str, *shape: int) -> NDArray:
            return self._buffer(f"hybrid {name}", rows * math.prod(shape)).reshape(rows, *shape)

        convolved, keys_end = buffer("convolved", channels), channels - heads * width
        memory = hybrid.Memory(
            windows=windows,
            memories=memories,
            attention_gate=buffer("attention_gate", weights.attention_gate.biases.shape[1]),
            qkv=buffer("qkv", channels),
            gates=buffer("gates", weights.gates.biases.shape[1]),
            convolved=convolved,
            query=convolved[:, : keys_end // 2].reshape(rows, -1, key_width),
            key=convolved[:, keys_end // 2 : keys_end].reshape(rows, -1, key_width),
            value=convolved[:, keys_end:].reshape(rows, heads, width),
            decay=buffer("decay", heads),
            beta=buffer("beta", heads),
            out=buffer("out", heads, width),
        )
        return hybrid.Hybrid(weights, Chunks(batch.first_rows, batch.counts, batch.state_slots), memory)
