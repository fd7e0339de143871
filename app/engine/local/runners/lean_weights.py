"""A model's weights in the lean step's layout."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....model.weights import as_stored
from ..kernels.cpu import hybrid
from ..kernels.cpu.attention import NO_WINDOW, Heads
from ..kernels.cpu.lean_step import Model
from ..kernels.cpu.packing import empty_matrices, interleave, pack
from ..kernels.cpu.tiles import element_type, elements
from .lean_outline import Outline

_NO_NORM = torch.empty(0)

_Linear = tuple[Any, Tensor]  # a weight, as `pack` takes it, and a bias


def from_checkpoint(outline: Outline, stored: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """The model's parameters, if the checkpoint has each as it is. One with images keeps them a level down."""
    tensors = {name.replace(".language_model.", "."): tensor for name, tensor in stored.items()}
    whole = all(name in tensors and tensors[name].shape == shape for name, (shape, _) in outline.parameters.items())
    return {name: tensors[name] for name in outline.parameters} if whole else None


def from_model(model: Any) -> dict[str, Tensor]:
    """Empties the model, so that each weight goes as soon as it is packed."""
    tensors = {name: as_stored(parameter) for name, parameter in model.named_parameters()}
    for module in model.modules():
        module._parameters.clear()
    return tensors


def take_weights(outline: Outline, tensors: dict[str, Tensor]) -> tuple[Tensor | None, Model, hybrid.Weights | None]:
    """The embeddings as stored, unless the head has them, and all else packed. Each leaves `tensors`, so it can go."""
    whole, offset = _Module(outline, tensors, ""), outline.norm_offset
    body, shared, added = whole / "model", _Stacks(outline.stored), _Stacks(outline.stored)
    table, tied = body.take("embed_tokens.weight"), not whole.has("lm_head")
    shared.add(1, {"head": (table, torch.zeros(len(table))) if tied else whole.joined("lm_head")}, {})
    embeddings = None if tied and outline.stored != torch.int8 else table.clone()  # which lets go of the checkpoint
    width = table.shape[1]
    del table
    layers = [body / f"layers.{index}" for index in range(outline.depth)]
    attends = np.array([layer.has("self_attn.o_proj") for layer in layers], np.int64)
    for layer, has_attention in zip(layers, attends, strict=True):
        if has_attention:
            qkv, gate = _attention_inputs(layer / "self_attn")
            linears = {"qkv": qkv, "output": layer.joined("self_attn.o_proj")}
            shared.add(attends.sum(), linears, _attention_norms(layer), offset)
            added.add(attends.sum(), {"attention_gate": gate} if gate else {}, {})
        else:
            added.add(len(attends) - attends.sum(), *_delta_net(layer / "linear_attn"))
        shared.add(len(attends), _mlp_linears(layer / "mlp"), _norms(layer), offset)
    lean = Model(
        heads=Heads(*outline.heads),
        epsilon=outline.epsilon,
        gate=outline.gate,
        embeddings=np.empty((0, width), element_type(outline.dtype)),  # each step brings its own
        rotations=np.array(outline.rotary.of_layers),
        windows=np.full(attends.sum(), NO_WINDOW),
        attends=attends,
        final_norm=elements(body.take("norm.weight").float() + offset),
        **shared.fields,
    )
    return embeddings, lean, hybrid.Weights(**added.fields) if added.fields else None


@dataclass(frozen=True)
class _Module:
    """The tensors whose names start alike."""

    outline: Outline
    tensors: dict[str, Tensor]
    prefix: str

    def __truediv__(self, name: str) -> "_Module":
        return _Module(self.outline, self.tensors, f"{self.prefix}{name}.")

    def has(self, name: str, parameter: str = "weight") -> bool:
        return f"{self.prefix}{name}.{parameter}" in self.outline.parameters

    def take(self, name: str) -> Tensor:
        """With the values that the model has: rounded as it rounds them, and never widened."""
        tensor, (_, dtype) = self.tensors.pop(self.prefix + name), self.outline.parameters[self.prefix + name]
        return tensor if dtype == torch.float32 and tensor.itemsize <= dtype.itemsize else tensor.to(dtype)

    def joined(self, *names: str) -> _Linear:
        """Those of these linear layers that it has, as one."""
        weights = {name: self.take(f"{name}.weight") for name in names if self.has(name)}
        biases = [
            self.take(f"{name}.bias").float() if self.has(name, "bias") else torch.zeros(len(weight))
            for name, weight in weights.items()
        ]
        first, *others = weights.values()
        return torch.cat([first, *others]) if others else first, torch.cat(biases)  # the head is too large to copy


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
                inputs = (weight if isinstance(weight, Tensor) else weight[0]).shape[1]
                self.fields[name] = empty_matrices(layers, len(bias), inputs, self._stored)
            pack(self.fields[name], self._filled[name], weight, bias)
        for name, vector in vectors.items():
            stack = self.fields.setdefault(name, np.empty((layers, *vector.shape), np.float32))
            stack[self._filled[name]] = elements(vector.float() + offset)
        self._filled.update([*linears, *vectors])


def _norms(layer: _Module) -> dict[str, Tensor]:
    around = layer.has("pre_feedforward_layernorm")  # Gemma has a norm on either side of each part
    return {
        "input_norm": layer.take("input_layernorm.weight"),
        "mlp_norm": layer.take("pre_feedforward_layernorm.weight" if around else "post_attention_layernorm.weight"),
        "down_norm": layer.take("post_feedforward_layernorm.weight") if around else _NO_NORM,
    }


def _attention_norms(layer: _Module) -> dict[str, Tensor]:
    own, around = layer / "self_attn", layer.has("pre_feedforward_layernorm")
    heads = [own.take(f"{name}.weight") for name in ("q_norm", "k_norm") if own.has(name)]
    return {
        "head_norms": torch.cat(heads) if heads else _NO_NORM,
        "output_norm": layer.take("post_attention_layernorm.weight") if around else _NO_NORM,
    }


def _attention_inputs(own: _Module) -> tuple[_Linear, _Linear | None]:
    """Phi keeps joined what the others keep apart. In Qwen3.5 each head's queries are followed by its output's gate."""
    weight, bias = own.joined("qkv_proj", "q_proj", "k_proj", "v_proj")
    if not own.outline.hybrid:
        return (weight, bias), None
    rows, (queries, _, width, _) = torch.arange(len(weight)), own.outline.heads
    gates = (rows < 2 * queries * width) & (rows // width % 2 == 1)
    return (weight[~gates], bias[~gates]), (weight[gates], bias[gates])


def _mlp_linears(mlp: _Module) -> dict[str, _Linear]:
    if mlp.has("gate_up_proj"):
        weights, biases = (part.chunk(2) for part in mlp.joined("gate_up_proj"))
    else:
        weights, biases = zip(mlp.joined("gate_proj"), mlp.joined("up_proj"), strict=True)
    return {"gate_up": (weights, interleave(*biases)), "down": mlp.joined("down_proj")}


def _delta_net(own: _Module) -> tuple[dict[str, _Linear], dict[str, Tensor]]:
    gates, taps = own.joined("in_proj_z", "in_proj_b", "in_proj_a"), own.take("conv1d.weight")[:, 0].T
    return {"qkv": own.joined("in_proj_qkv"), "gates": gates, "output": own.joined("out_proj")}, {
        "taps": taps,
        "tap_biases": torch.zeros(taps.shape[1]),
        "decay_rates": own.take("A_log").float().exp(),
        "step_biases": own.take("dt_bias"),
        "norm": own.take("norm.weight"),
    }
