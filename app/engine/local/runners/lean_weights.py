"""Which transformers models the lean step can compute, and their weights in its layout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....model.hardware import has_matrix_unit
from ..kernels.cpu.attention import NO_WINDOW, Heads
from ..kernels.cpu.lean_step import Model
from ..kernels.cpu.packing import empty_matrices, interleave, pack, storage_dtype
from ..kernels.cpu.products import GELU_GATE, SILU_GATE
from ..kernels.cpu.tiles import PANEL, Floats, elements

_FAMILIES = {f"{name}ForCausalLM" for name in ("Gemma3", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")}
_GATES = {"silu": SILU_GATE, "gelu_pytorch_tanh": GELU_GATE}


def fits(model: Any, int8: bool) -> bool:
    """Exact classes only: a subclass or remote code may compute anything."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return False
    rotated = Rotary(model)(torch.zeros(1))[0].shape[2]
    sizes = config.hidden_size, config.intermediate_size, model.model.layers[0].self_attn.head_dim, rotated
    capped = any(getattr(config, f"{where}_logit_softcapping", None) for where in ("attn", "final"))
    faster_in_torch = has_matrix_unit(model.dtype) and not int8
    return _activation(config) in _GATES and not (any(size % PANEL for size in sizes) or capped or faster_in_torch)


class Rotary:
    """The model's own rotary embeddings. Gemma has one for each kind of layer, and SmolLM3 has layers with none."""

    def __init__(self, model: Any) -> None:
        self._embedding, layers = model.model.rotary_emb, [layer.self_attn for layer in model.model.layers]
        kinds = [(layer.layer_type,) if _is_gemma(model) else () for layer in layers]
        self._kinds = sorted(set(kinds))
        rotates = [bool(getattr(layer, "use_rope", True)) for layer in layers]
        self.of_layers = np.where(rotates, [self._kinds.index(kind) for kind in kinds], -1)

    def __call__(self, positions: Tensor) -> tuple[Floats, Floats]:
        """Cosines and sines, as [kinds, positions, rotated width]."""
        cos, sin = zip(*(self._embedding(torch.empty(0), positions[None], *kind) for kind in self._kinds), strict=True)
        return elements(torch.cat(cos)), elements(torch.cat(sin))


def take_weights(model: Any, rotary: Rotary, int8: bool) -> Model:
    """Empties the model layer by layer, so that two copies of it are never in memory."""
    config, body, first = model.config, model.model, model.model.layers[0].self_attn
    stored = torch.int8 if int8 else storage_dtype([m.weight for m in model.modules() if isinstance(m, nn.Linear)])
    offset = int(_is_gemma(model))  # it keeps each norm's weight less one
    fields: dict[str, Any] = {
        name: elements(torch.stack([_norms(layer)[name] for layer in body.layers]).float() + offset)
        for name in _norms(body.layers[0])
    }
    for index, layer in enumerate(body.layers):
        for name, (weight, bias) in _linears(layer).items():
            if name not in fields:
                fields[name] = empty_matrices(len(body.layers), len(weight), weight.shape[1], stored)
            pack(fields[name], index, weight, bias)
        layer.to("meta")
    head = empty_matrices(1, model.lm_head.out_features, model.lm_head.in_features, stored)
    pack(head, 0, model.lm_head.weight, None)
    return Model(
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, first.head_dim, first.scaling),
        epsilon=float(config.rms_norm_eps),
        gate=_GATES[_activation(config)],
        # A copy, with any scale applied, which lets go of the mapped checkpoint.
        embeddings=elements(body.embed_tokens(torch.arange(body.embed_tokens.num_embeddings))),
        rotations=rotary.of_layers,
        windows=np.full(len(body.layers), NO_WINDOW),
        final_norm=elements(body.norm.weight.float() + offset),
        head=head,
        **fields,
    )


def _is_gemma(model: Any) -> bool:
    return model.config.model_type == "gemma3_text"


def _activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def _norms(layer: Any) -> dict[str, Tensor]:
    own, none = layer.self_attn, torch.empty(0)
    norms = {
        "attention_norm": layer.input_layernorm.weight,
        "head_norms": torch.cat([own.q_norm.weight, own.k_norm.weight]) if hasattr(own, "q_norm") else none,
    }
    if not hasattr(layer, "pre_feedforward_layernorm"):
        return norms | {"output_norm": none, "mlp_norm": layer.post_attention_layernorm.weight, "down_norm": none}
    return norms | {
        "output_norm": layer.post_attention_layernorm.weight,
        "mlp_norm": layer.pre_feedforward_layernorm.weight,
        "down_norm": layer.post_feedforward_layernorm.weight,
    }


def _linears(layer: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Each product's weight and bias. Phi keeps joined those that the others keep apart."""
    own, mlp = layer.self_attn, layer.mlp
    qkv = (own.qkv_proj,) if hasattr(own, "qkv_proj") else (own.q_proj, own.k_proj, own.v_proj)
    weight, bias = _joined(*((mlp.gate_up_proj,) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj, mlp.up_proj)))
    return {
        "qkv": _joined(*qkv),
        "output": _joined(own.o_proj),
        "gate_up": (interleave(*weight.chunk(2)), interleave(*bias.chunk(2))),
        "down": _joined(mlp.down_proj),
    }


def _joined(*linears: nn.Linear) -> tuple[Tensor, Tensor]:
    biases = [torch.zeros(each.out_features) if each.bias is None else each.bias.float() for each in linears]
    return torch.cat([each.weight for each in linears]), torch.cat(biases)
