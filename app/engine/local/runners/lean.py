"""The packed runner for the Llama and Qwen families on a CPU: no Python between the products."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from ....model.hardware import has_matrix_unit
from ....model.spec import ModelSpec
from ..kernels.batch import PackedBatch, copy_rows
from ..kernels.cpu import attention, products
from ..kernels.cpu.attention import NO_WINDOW, Heads
from ..kernels.cpu.attention_plan import plan_attention
from ..kernels.cpu.lean_step import Inputs, Memory, Model, Work, lean_step
from ..kernels.cpu.packing import Matrices, empty_matrices, interleave, pack, storage_dtype
from ..kernels.cpu.simd import LANES
from ..kernels.cpu.team import team_size
from ..kernels.cpu.tiles import PANEL, ROWS, TILE, Floats, aligned, as_tensor, element_type, elements, round_up
from ..sequence import Sequence
from ..step import BLOCK_TOKENS, Step
from .base import StepOutput
from .forward import Forward

_FAMILIES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


def fits(model: Any, int8: bool) -> bool:
    """Exact classes only: a subclass or remote code may compute anything."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return False
    sizes = (config.hidden_size, config.intermediate_size, model.model.layers[0].self_attn.head_dim)
    faster_in_torch = has_matrix_unit(model.dtype) and not int8
    return config.hidden_act == "silu" and not any(size % PANEL for size in sizes) and not faster_in_torch


class LeanRunner:
    def __init__(self, forward: Forward, int8: bool = False) -> None:
        model = forward.model
        self._rotary = model.model.rotary_emb
        self._vocabulary = model.lm_head.out_features
        self._dtype = element_type(model.dtype)
        self._threads = team_size()
        self._model = _take_weights(model, int8)
        self._buffers: dict[str, NDArray] = {}

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        model = self._model
        model.windows[:] = [getattr(layer, "window", None) or NO_WINDOW for layer in spec.layers]
        self._store = aligned(len(model.windows), blocks, model.heads.block_elements, dtype=self._dtype)
        self._scratch = attention.scratch(self._threads, model.heads, blocks * BLOCK_TOKENS, self._dtype)

    def retain(self, running: Container[Sequence]) -> None:
        """The scheduler knows whose each block is."""

    def run(self, step: Step) -> StepOutput:
        if step.block_copies:
            copy_rows([as_tensor(self._store).transpose(0, 1)], step.block_copies)
        batch, layers = PackedBatch.of(step), step.layers
        memory = self._memory(batch, len(layers))
        lean_step(self._threads, Work(self._model, self._inputs(batch, layers), memory))
        states = dict(zip(layers, torch.from_numpy(memory.states), strict=True))
        return StepOutput(states, [torch.from_numpy(memory.logits[:, : self._vocabulary])])

    def _inputs(self, batch: PackedBatch, layers: list[int]) -> Inputs:
        cos, sin = self._rotary(torch.empty(0), torch.from_numpy(batch.positions)[None])
        used, sharing = (
            np.union1d(batch.state_rows, batch.logit_rows),
            self._model.heads.queries // self._model.heads.keys,
        )
        every = plan_attention(batch, np.arange(len(batch.tokens)), sharing, self._threads)
        state_places = np.full(len(self._model.windows) + 2, -1)
        state_places[layers] = range(len(layers))
        return Inputs(
            tokens=batch.tokens,
            slots=batch.slots,
            cos=elements(cos[0]),
            sin=elements(sin[0]),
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
        widest = max(width, model.qkv.biases.shape[1])
        return Memory(
            store=self._store,
            residual=self._buffer("residual", rows * width),
            used_residual=self._buffer("used_residual", rows * width),
            qkv=self._buffer("qkv", rows * widest),
            narrow=self._buffer("narrow", rows * widest, self._dtype),
            gated=self._buffer("gated", rows * inner, self._dtype),
            for_products=products.Scratch(
                sums=self._buffer("sums", self._threads * 2 * TILE).reshape(self._threads, -1),
                integers=self._buffer("integers", rows * max(widest, inner), np.int16),
                scales=self._buffer("scales", rows * LANES),
            ),
            for_attention=self._scratch,
            states=np.empty((layers, len(batch.state_rows), width), np.float32),
            logits=self._buffer("logits", scored * columns).reshape(scored, columns),
        )

    def _buffer(self, name: str, size: int, dtype: DTypeLike = np.float32) -> NDArray:
        """Kept between steps: fresh memory would cost a page fault every 4 KiB."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = aligned(2 * size, dtype=dtype)
        return self._buffers[name][:size]


def _take_weights(model: Any, int8: bool) -> Model:
    """Empties the model layer by layer, so that two copies of it are never in memory."""
    config, layers, first = model.config, model.model.layers, model.model.layers[0].self_attn
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    stored = torch.int8 if int8 else storage_dtype(linears)
    del linears
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, first.head_dim, first.scaling)
    norms = {name: _stacked([_norms(layer)[name] for layer in layers]) for name in _norms(layers[0])}
    matrices: dict[str, Matrices] = {}
    for index, layer in enumerate(layers):
        for name, (weight, bias) in _linears(layer).items():
            if name not in matrices:
                matrices[name] = empty_matrices(len(layers), len(weight), weight.shape[1], stored)
            pack(matrices[name], index, weight, bias)
        layer.to("meta")
    head = empty_matrices(1, model.lm_head.out_features, model.lm_head.in_features, stored)
    pack(head, 0, model.lm_head.weight, None)
    fields: dict[str, Any] = norms | matrices
    return Model(
        heads=heads,
        epsilon=float(config.rms_norm_eps),
        embeddings=elements(model.model.embed_tokens.weight.clone()),  # a copy lets go of the mapped checkpoint
        windows=np.full(len(layers), NO_WINDOW),
        final_norm=_stacked([model.model.norm.weight])[0],
        head=head,
        **fields,
    )


def _norms(layer: Any) -> dict[str, Tensor]:
    own = layer.self_attn
    return {
        "attention_norm": layer.input_layernorm.weight,
        "head_norms": torch.cat([own.q_norm.weight, own.k_norm.weight]) if hasattr(own, "q_norm") else torch.empty(0),
        "mlp_norm": layer.post_attention_layernorm.weight,
    }


def _linears(layer: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Each product's weight and bias."""
    own, mlp = layer.self_attn, layer.mlp
    qkv, gate, up = (own.q_proj, own.k_proj, own.v_proj), mlp.gate_proj, mlp.up_proj
    return {
        "qkv": (torch.cat([linear.weight for linear in qkv]), torch.cat([_bias(linear) for linear in qkv])),
        "output": (own.o_proj.weight, _bias(own.o_proj)),
        "gate_up": (interleave(gate.weight, up.weight), interleave(_bias(gate), _bias(up))),
        "down": (mlp.down_proj.weight, _bias(mlp.down_proj)),
    }


def _stacked(vectors: list[Tensor]) -> Floats:
    return elements(torch.stack(vectors).float())


def _bias(linear: nn.Linear) -> Tensor:
    return torch.zeros(linear.out_features) if linear.bias is None else linear.bias.float()
