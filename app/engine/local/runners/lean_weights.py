"""Which transformers models the lean step can compute, and their weights in its layout."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....model.hardware import has_matrix_unit
from ..kernels.cpu import hybrid
from ..kernels.cpu.attention import NO_WINDOW, Heads
from ..kernels.cpu.lean_step import Model
from ..kernels.cpu.packing import empty_matrices, interleave, pack, storage_dtype
from ..kernels.cpu.products import GELU_GATE, SILU_GATE
from ..kernels.cpu.simd import LANES
from ..kernels.cpu.tiles import PANEL, Floats, elements

_FAMILIES = {
    f"{name}ForCausalLM" for name in ("Gemma3", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "Qwen3_5", "SmolLM3")
}
_GATES = {"silu": SILU_GATE, "gelu_pytorch_tanh": GELU_GATE}
_NO_NORM = torch.empty(0)

_Linear = tuple[Tensor, Tensor]  # a weight and a bias


def fits(model: Any, int8: bool) -> bool:
    """Exact classes only: a subclass or remote code may compute anything."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return False
    if _is_hybrid(model) and not _hybrid_fits(config):
        return False
    rotated = Rotary(model)(torch.zeros(1))[0].shape[2]
    sizes = config.hidden_size, config.intermediate_size, _attentions(model)[0].head_dim, rotated
    capped = any(getattr(config, f"{where}_logit_softcapping", None) for where in ("attn", "final"))
    faster_in_torch = has_matrix_unit(model.dtype) and not int8
    return _activation(config) in _GATES and not (any(size % PANEL for size in sizes) or capped or faster_in_torch)


def _hybrid_fits(config: Any) -> bool:
    in_order = "linear_attention" in config.layer_types and config.layer_types[-1] == "full_attention"
    uneven = config.linear_key_head_dim % LANES or config.linear_value_head_dim % PANEL
    return in_order and config.hidden_act == "silu" and not uneven


class Rotary:
    """The model's own rotary embeddings. Gemma has one for each kind of layer, and SmolLM3 has layers with none."""

    def __init__(self, model: Any) -> None:
        self._embedding, layers = model.model.rotary_emb, _attentions(model)
        kinds = [(layer.layer_type,) if _is_gemma(model) else () for layer in layers]
        self._kinds = sorted(set(kinds))
        rotates = [bool(getattr(layer, "use_rope", True)) for layer in layers]
        self.of_layers = np.where(rotates, [self._kinds.index(kind) for kind in kinds], -1)

    def __call__(self, positions: Tensor) -> tuple[Floats, Floats]:
        """Cosines and sines, as [kinds, positions, rotated width]."""
        cos, sin = zip(*(self._embedding(torch.empty(0), positions[None], *kind) for kind in self._kinds), strict=True)
        return elements(torch.cat(cos)), elements(torch.cat(sin))


def take_weights(model: Any, rotary: Rotary, int8: bool) -> tuple[Model, hybrid.Weights | None]:
    """Empties the model layer by layer, so that two copies of it are never in memory."""
    config, body, first = model.config, model.model, _attentions(model)[0]
    stored = torch.int8 if int8 else storage_dtype([m.weight for m in model.modules() if isinstance(m, nn.Linear)])
    offset = int(_is_gemma(model) or _is_hybrid(model))  # they keep each norm's weight less one
    attends = np.array([hasattr(layer, "self_attn") for layer in body.layers], np.int64)
    shared, added = _Stacks(stored), _Stacks(stored)
    for layer, has_attention in zip(body.layers, attends, strict=True):
        shared.add(len(attends), _mlp_linears(layer.mlp), _norms(layer), offset)
        if has_attention:
            qkv, gate = _attention_inputs(layer.self_attn, _is_hybrid(model))
            linears = {"qkv": qkv, "output": _joined(layer.self_attn.o_proj)}
            shared.add(attends.sum(), linears, _attention_norms(layer), offset)
            added.add(attends.sum(), {"attention_gate": gate} if gate else {}, {})
        else:
            added.add(len(attends) - attends.sum(), *_delta_net(layer.linear_attn))
        layer.to("meta")
    shared.add(1, {"head": _joined(model.lm_head)}, {})
    lean = Model(
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, first.head_dim, first.scaling),
        epsilon=float(config.rms_norm_eps),
        gate=_GATES[_activation(config)],
        # A copy, with any scale applied, which lets go of the mapped checkpoint.
        embeddings=elements(body.embed_tokens(torch.arange(body.embed_tokens.num_embeddings))),
        rotations=rotary.of_layers,
        windows=np.full(attends.sum(), NO_WINDOW),
        attends=attends,
        final_norm=elements(body.norm.weight.float() + offset),
        **shared.fields,
    )
    return lean, hybrid.Weights(**added.fields) if added.fields else None


class _Stacks:
    """The weights of like layers, each name's in one array."""

    def __init__(self, stored: torch.dtype) -> None:
        self.fields: dict[str, Any] = {}
        self._stored = stored
        self._filled = Counter[str]()

    def add(self, layers: int, linears: dict[str, _Linear], vectors: dict[str, Tensor], offset: int = 0) -> None:
        """The next of so many layers."""
        for name, (weight, bias) in linears.items():
            if name not in self.fields:
                self.fields[name] = empty_matrices(layers, len(weight), weight.shape[1], self._stored)
            pack(self.fields[name], self._filled[name], weight, bias)
        for name, vector in vectors.items():
            stack = self.fields.setdefault(name, np.empty((layers, *vector.shape), np.float32))
            stack[self._filled[name]] = elements(vector.float() + offset)
        self._filled.update([*linears, *vectors])


def _attentions(model: Any) -> list[Any]:
    return [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]


def _is_hybrid(model: Any) -> bool:
    return type(model).__name__ == "Qwen3_5ForCausalLM"


def _is_gemma(model: Any) -> bool:
    return model.config.model_type == "gemma3_text"


def _activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def _norms(layer: Any) -> dict[str, Tensor]:
    around = hasattr(layer, "pre_feedforward_layernorm")  # Gemma has a norm on either side of each part
    return {
        "input_norm": layer.input_layernorm.weight,
        "mlp_norm": (layer.pre_feedforward_layernorm if around else layer.post_attention_layernorm).weight,
        "down_norm": layer.post_feedforward_layernorm.weight if around else _NO_NORM,
    }


def _attention_norms(layer: Any) -> dict[str, Tensor]:
    own, around = layer.self_attn, hasattr(layer, "pre_feedforward_layernorm")
    return {
        "head_norms": torch.cat([own.q_norm.weight, own.k_norm.weight]) if hasattr(own, "q_norm") else _NO_NORM,
        "output_norm": layer.post_attention_layernorm.weight if around else _NO_NORM,
    }


def _attention_inputs(own: Any, gated: bool) -> tuple[_Linear, _Linear | None]:
    """Phi keeps joined what the others keep apart. In Qwen3.5 each head's queries are followed by its output's gate."""
    if not gated:
        return _joined(*((own.qkv_proj,) if hasattr(own, "qkv_proj") else (own.q_proj, own.k_proj, own.v_proj))), None
    weight, bias = _joined(own.q_proj, own.k_proj, own.v_proj)
    rows = torch.arange(len(weight))
    gates = (rows < own.q_proj.out_features) & (rows // own.head_dim % 2 == 1)
    return (weight[~gates], bias[~gates]), (weight[gates], bias[gates])


def _mlp_linears(mlp: Any) -> dict[str, _Linear]:
    weight, bias = _joined(*((mlp.gate_up_proj,) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj, mlp.up_proj)))
    return {"gate_up": (interleave(*weight.chunk(2)), interleave(*bias.chunk(2))), "down": _joined(mlp.down_proj)}


def _delta_net(own: Any) -> tuple[dict[str, _Linear], dict[str, Tensor]]:
    gates = _joined(own.in_proj_z, own.in_proj_b, own.in_proj_a)
    return {"qkv": _joined(own.in_proj_qkv), "gates": gates, "output": _joined(own.out_proj)}, {
        "taps": own.conv1d.weight[:, 0].T,
        "tap_biases": torch.zeros(own.conv_dim),
        "decay_rates": own.A_log.float().exp(),
        "step_biases": own.dt_bias,
        "norm": own.norm.weight,
    }


def _joined(*linears: nn.Linear) -> _Linear:
    biases = [torch.zeros(each.out_features) if each.bias is None else each.bias.float() for each in linears]
    weights = [each.weight for each in linears]
    return torch.cat(weights) if weights[1:] else weights[0], torch.cat(biases)  # the head is too large to copy
