"""The packed runner for the Llama and Qwen families on a CPU: no Python between the products."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ....model.hardware import has_matrix_unit
from ....model.spec import ModelSpec
from ..kernels.batch import PackedBatch, copy_rows
from ..kernels.cpu.attention import NO_WINDOW, Heads, query_runs, scratch
from ..kernels.cpu.lean_step import Inputs, Memory, Weights, lean_step
from ..kernels.cpu.products import interleave, pack, storage_dtype
from ..kernels.cpu.team import launch, team_size
from ..kernels.cpu.tiles import PANEL, ROWS, aligned, as_tensor, element_type, elements, round_up
from ..sequence import Sequence
from ..step import BLOCK_TOKENS, Step
from .base import StepOutput
from .forward import Forward

_FAMILIES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


def fits(model: Any) -> bool:
    """Exact classes only: a subclass or remote code may compute anything."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return False
    sizes = (config.hidden_size, config.intermediate_size, model.model.layers[0].self_attn.head_dim)
    return config.hidden_act == "silu" and not any(size % PANEL for size in sizes) and not has_matrix_unit(model.dtype)


class LeanRunner:
    def __init__(self, forward: Forward) -> None:
        model, config = forward.model, forward.model.config
        attention = model.model.layers[0].self_attn
        self._heads = Heads(
            config.num_attention_heads, config.num_key_value_heads, attention.head_dim, attention.scaling
        )
        self._epsilon = float(config.rms_norm_eps)
        self._rotary = model.model.rotary_emb
        self._vocabulary = model.lm_head.out_features
        self._dtype = element_type(model.dtype)
        self._threads = team_size()
        self._weights = _take_weights(model)
        self._buffers: dict[str, NDArray[Any]] = {}

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        self._weights.windows[:] = [getattr(layer, "window", None) or NO_WINDOW for layer in spec.layers]
        self._store = aligned(len(self._weights.qkv), blocks, self._heads.block_elements, dtype=self._dtype)
        self._scratch = scratch(self._threads, self._heads, blocks * BLOCK_TOKENS, self._dtype)

    def retain(self, running: Container[Sequence]) -> None:
        """The scheduler knows whose each block is."""

    def run(self, step: Step) -> StepOutput:
        if step.block_copies:
            copy_rows([as_tensor(self._store).transpose(0, 1)], step.block_copies)
        batch, weights, layers = PackedBatch.of(step), self._weights, step.layers
        depth, width = weights.attention_norm.shape
        rows, scored = round_up(len(batch.tokens), ROWS), len(batch.logit_rows)
        widest = max(width, weights.qkv_bias.shape[1])
        memory = Memory(
            self._store,
            self._buffer("residual", rows * width),
            self._buffer("used_residual", rows * width),
            self._buffer("qkv", rows * widest),
            self._buffer("narrow", rows * widest, self._dtype),
            self._buffer("gated", rows * weights.gate_up_bias.shape[1] // 2, self._dtype),
            *self._scratch,
            np.empty((len(layers), len(batch.state_rows), width), np.float32),
            self._buffer("logits", scored * len(weights.head_bias)).reshape(scored, len(weights.head_bias)),
        )
        state_places = np.full(depth + 2, -1)
        state_places[layers] = range(len(layers))
        launch(lean_step, self._threads, self._heads, self._epsilon, weights, self._inputs(batch, state_places), memory)
        states = dict(zip(layers, torch.from_numpy(memory.states), strict=True))
        return StepOutput(states, [torch.from_numpy(memory.logits[:, : self._vocabulary])])

    def _inputs(self, batch: PackedBatch, state_places: NDArray[np.int64]) -> Inputs:
        cos, sin = self._rotary(torch.empty(0), torch.from_numpy(batch.positions)[None])
        used = np.union1d(batch.state_rows, batch.logit_rows)
        sharing = self._heads.queries // self._heads.keys
        return Inputs(
            tokens=batch.tokens,
            positions=batch.positions,
            table_starts=batch.table_starts,
            slots=batch.slots,
            table=batch.table,
            cos=elements(cos[0]),
            sin=elements(sin[0]),
            all_rows=np.arange(len(batch.tokens)),
            all_runs=query_runs(batch.table_starts, sharing),
            used_rows=used,
            used_runs=query_runs(batch.table_starts[used], sharing),
            state_rows=batch.state_rows,
            states_in_used=used.searchsorted(batch.state_rows),
            logits_in_used=used.searchsorted(batch.logit_rows),
            state_places=state_places,
        )

    def _buffer(self, name: str, size: int, dtype: Any = np.float32) -> NDArray[Any]:
        """Kept between steps: fresh memory would cost a page fault every 4 KiB."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = aligned(2 * size, dtype=dtype)
        return self._buffers[name][:size]


def _take_weights(model: Any) -> Weights:
    """Empties the model layer by layer, so that two copies of it are never in memory."""
    stored = storage_dtype([module.weight for module in model.modules() if isinstance(module, nn.Linear)])
    layers, arrays = model.model.layers, {}
    for index, layer in enumerate(layers):
        for name, tensor in _layer_tensors(layer).items():
            if name not in arrays:
                dtype = element_type(stored) if tensor.ndim == 2 else np.float32
                arrays[name] = aligned(len(layers), tensor.numel(), dtype=dtype)
            if tensor.ndim == 2:
                pack(tensor, stored, arrays[name][index])
            else:
                arrays[name][index] = tensor.float().numpy()
        layer.to("meta")
    columns, width = round_up(model.lm_head.out_features, PANEL), model.lm_head.in_features
    head = aligned(columns * width, dtype=element_type(stored))
    pack(model.lm_head.weight, stored, head)
    return Weights(
        **arrays,
        windows=np.full(len(layers), NO_WINDOW),
        embeddings=elements(model.model.embed_tokens.weight.clone()),  # a copy lets go of the mapped checkpoint
        final_norm=elements(model.model.norm.weight.float().clone()),
        head=head,
        head_bias=aligned(columns),
    )


def _layer_tensors(layer: Any) -> dict[str, Tensor]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
    normed = hasattr(attention, "q_norm")
    return {
        "attention_norm": layer.input_layernorm.weight,
        "qkv": torch.cat([linear.weight for linear in qkv]),
        "qkv_bias": torch.cat([_bias(linear) for linear in qkv]),
        "head_norms": torch.cat([attention.q_norm.weight, attention.k_norm.weight]) if normed else torch.empty(0),
        "output": attention.o_proj.weight,
        "output_bias": _bias(attention.o_proj),
        "mlp_norm": layer.post_attention_layernorm.weight,
        "gate_up": interleave(mlp.gate_proj.weight, mlp.up_proj.weight),
        "gate_up_bias": interleave(_bias(mlp.gate_proj), _bias(mlp.up_proj)),
        "down": mlp.down_proj.weight,
        "down_bias": _bias(mlp.down_proj),
    }


def _bias(linear: nn.Linear) -> Tensor:
    return torch.zeros(linear.out_features) if linear.bias is None else linear.bias.float()
