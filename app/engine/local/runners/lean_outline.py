"""Which transformers models the lean step can compute, and all that it needs to know of one beside its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....model.spec import context_length
from ....model.weights import as_stored
from ..kernels.cpu.finish import GELU_GATE, SILU_GATE
from ..kernels.cpu.packing import storage_dtype
from ..kernels.cpu.simd import LANES
from ..kernels.cpu.tiles import PANEL

_FAMILIES = {
    f"{name}ForCausalLM" for name in ("Gemma3", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "Qwen3_5", "SmolLM3")
}
_GATES = {"silu": SILU_GATE, "gelu_pytorch_tanh": GELU_GATE}


@dataclass(frozen=True, eq=False)
class Rotary:
    """Gemma has a rotation for each kind of layer, and SmolLM3 has layers with none."""

    frequencies: Tensor  # [kinds, rotated width]
    scales: Tensor  # [kinds]
    of_layers: list[int]  # for each layer with attention: its kind, or -1

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, as [kinds, positions, rotated width]."""
        angles, scales = positions[:, None].float() * self.frequencies[:, None], self.scales[:, None, None]
        return angles.cos() * scales, angles.sin() * scales


@dataclass(frozen=True, eq=False)
class Outline:
    dtype: torch.dtype  # of the arithmetic
    stored: torch.dtype  # of the matrices
    parameters: dict[str, tuple[tuple[int, ...], torch.dtype]]  # a head that is tied to the embeddings is left out
    depth: int
    heads: tuple[int, int, int, float]  # of queries, of keys, their width and their scale
    epsilon: float
    gate: int
    embedding_scale: float
    norm_offset: int  # 1 where each norm keeps its weight less one
    hybrid: bool
    rotary: Rotary


def outline_of(model: Any, int8: bool) -> Outline | None:
    """Exact classes only: a subclass or remote code may compute anything."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return None
    hybrid, gemma = kind.__name__ == "Qwen3_5ForCausalLM", kind.__name__ == "Gemma3ForCausalLM"
    if hybrid and not _hybrid_fits(config):
        return None
    attentions = [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    capped = any(getattr(config, f"{where}_logit_softcapping", None) for where in ("attn", "final"))
    if capped or activation not in _GATES or not (rotary := _rotary(model, attentions, gemma)):
        return None
    sizes = config.hidden_size, config.intermediate_size, attentions[0].head_dim, rotary.frequencies.shape[1]
    if any(size % PANEL for size in sizes):
        return None
    matrices = [as_stored(module.weight) for module in model.modules() if isinstance(module, nn.Linear)]
    return Outline(
        dtype=model.dtype,
        stored=torch.int8 if int8 else storage_dtype(matrices),
        parameters={name: (tuple(each.shape), each.dtype) for name, each in model.named_parameters()},
        depth=len(model.model.layers),
        heads=(config.num_attention_heads, config.num_key_value_heads, attentions[0].head_dim, attentions[0].scaling),
        epsilon=float(config.rms_norm_eps),
        gate=_GATES[activation],
        embedding_scale=model.model.embed_tokens.embed_scale.to(model.dtype).item() if gemma else 1.0,
        norm_offset=int(gemma or hybrid),
        hybrid=hybrid,
        rotary=rotary,
    )


def _hybrid_fits(config: Any) -> bool:
    in_order = "linear_attention" in config.layer_types and config.layer_types[-1] == "full_attention"
    uneven = config.linear_key_head_dim % LANES or config.linear_value_head_dim % PANEL
    return in_order and config.hidden_act == "silu" and not uneven


def _rotary(model: Any, attentions: list[Any], by_kind: bool) -> Rotary | None:
    """None unless it is the model's own to the end of the context, where the parity check does not reach."""
    own = model.model.rotary_emb
    of_layers = [(layer.layer_type,) if by_kind else () for layer in attentions]
    kinds = sorted(set(of_layers))
    rotary = Rotary(
        torch.stack([getattr(own, "_".join([*kind, "inv_freq"])).float().repeat(2) for kind in kinds]),
        torch.tensor([float(getattr(own, "_".join([*kind, "attention_scaling"]))) for kind in kinds]),
        [kinds.index(k) if getattr(a, "use_rope", True) else -1 for k, a in zip(of_layers, attentions, strict=True)],
    )
    positions = torch.tensor([1, context_length(model.config) - 1])
    expected = zip(*(own(torch.empty(0), positions[None], *kind) for kind in kinds), strict=True)
    pairs = zip(rotary(positions), map(torch.cat, expected), strict=True)
    return rotary if all(a.shape == b.shape and torch.allclose(a, b, 0, 1e-6) for a, b in pairs) else None
