"""Takes over the operations by which a transformers model mixes tokens, and leaves it all that works on one token.

Attention has a registry for this. The recurrent operations are functions of each model's own file, with the signatures
of the kernel libraries that may stand in for them. They are diverted only inside `mixed_by`, on that thread.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers import AttentionInterface

from .base import Unsupported
from .forward import PROBE, Forward

# Arguments that reach an attention function and do not change its result. The mask has the last word on a window.
_HARMLESS = {
    *("dropout", "position_ids", "use_cache", "output_hidden_states", "output_router_logits", "logits_to_keep"),
    *("sliding_window", "return_dict", "is_causal", "deterministic"),
}
Operation = Literal["convolve", "recur", "scan"]


class Mixer(Protocol):
    """Tensors have tokens first, and no batch."""

    @property
    def positions(self) -> Tensor: ...

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        """`options` are fields of `AttentionSpec`."""

    def carry(self, operation: Operation, shape: tuple[int, ...], inputs: Tensor, *arguments: Any) -> Tensor:
        """The `Kernels` operation of that name, on states of that shape. The result is shaped as `inputs`."""


class Unmixed:
    """For a forward whose tokens are of no account: it reads and writes no store."""

    positions = torch.arange(len(PROBE))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def carry(self, operation: Operation, shape: tuple[int, ...], inputs: Tensor, *arguments: Any) -> Tensor:
        return torch.zeros_like(inputs)


_mixer: ContextVar[Mixer | None] = ContextVar("mixer", default=None)


@contextmanager
def mixed_by(mixer: Mixer) -> Iterator[None]:
    token = _mixer.set(mixer)
    try:
        yield
    finally:
        _mixer.reset(token)


def divert(forward: Forward, attention_name: str) -> None:
    """transformers builds no mask unless a mask function is registered under the same name."""
    AttentionInterface.register(attention_name, _attention)
    forward.use_attention(attention_name)
    model = forward.model
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, ours in _RECURRENT.items():
            if (original := vars(source).get(name)) and getattr(original, "func", None) is not _either:
                setattr(source, name, partial(_either, ours, original))
    for module in model.modules():
        if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj") and "expand_kv" not in vars(module):
            module.expand_kv = partial(_either, _keep_latents, module.expand_kv)


def _either(ours: Callable[..., Any], original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    mixer = _mixer.get()
    return original(*arguments, **options) if mixer is None else ours(mixer, *arguments, **options)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    mixer = _mixer.get()
    assert mixer
    if unknown := [n for n, given in others.items() if given is not None and given is not False and n not in _HARMLESS]:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    options = {"scale": query.shape[-1] ** -0.5 if scaling is None else scaling, "softcap": softcap, "sinks": s_aux}
    query, key = query[0].transpose(0, 1), key[0].transpose(0, 1)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retuned(module, query, mixer.positions.to(query.device))
    if value is None:
        return _latent_attention(mixer, module, query, key, attention_mask, options)[None], None
    return mixer.attend(query, key, value[0].transpose(0, 1), attention_mask, **options)[None], None


def _retuned(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its place in the batch, which is not its position."""
    places = torch.stack([positions, torch.arange(len(query), device=query.device)])
    right, applied = torch.log1p(torch.floor((places + 1) / module.floor_scale)) * module.attn_scale + 1
    return (query * (right / applied)[:, None, None]).to(query.dtype)


def _keep_latents(_: Mixer, latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, None]:
    return torch.cat([latents, rotary_keys], -1), None


def _latent_attention(mixer: Mixer, module: Any, query: Tensor, key: Tensor, mask: Any, options: Any) -> Tensor:
    """The matrix that would expand each latent to keys and values moves to the queries and the output."""
    rank, plain = module.kv_lora_rank, module.qk_nope_head_dim
    if "expansion" not in vars(module):  # through the layer, which may be quantized
        identity = torch.eye(rank, dtype=key.dtype, device=key.device)
        module.expansion = module.kv_b_proj(identity).view(rank, query.shape[1], -1)
    folded = torch.einsum("thk,rhk->thr", query[..., :plain], module.expansion[..., :plain])
    output = mixer.attend(
        torch.cat([folded, query[..., plain:]], -1), key, key[..., :rank], mask, latent=True, **options
    )
    return torch.einsum("thr,rhv->thv", output, module.expansion[..., plain:])


def _convolution(
    mixer: Mixer,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if activation not in (None, "silu", "swish") or dilation != 1:
        raise Unsupported(f"its convolution has the activation {activation} and a dilation of {dilation}")
    channels, taps = weight.shape
    return mixer.carry("convolve", (taps - 1, channels), hidden_states[0].T, weight, bias, bool(activation)).T[None]


def _delta_rule(
    mixer: Mixer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    both = torch.stack([query[0], key[0]]).float()
    if use_qk_l2norm_in_kernel:
        both *= torch.linalg.vecdot(both, both).add_(1e-6).rsqrt_()[..., None]
    shape = value.shape[2], key.shape[3], value.shape[3]
    output = mixer.carry(
        "recur", shape, value[0], both[0].mul_(shape[1] ** -0.5), both[1], g[0].float(), beta[0].float()
    )
    return output[None], None


def _mamba2_scan(
    mixer: Mixer,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, torch.inf),
    **_: Any,
) -> Tensor:
    """The delta rule's recurrence, with nothing taken out of the memory."""
    inputs, steps = hidden_states[0].float(), _time_steps(dt[0], dt_bias, dt_softplus).clamp(*dt_limit)
    shape = inputs.shape[1], B.shape[3], inputs.shape[2]
    output = mixer.carry("recur", shape, inputs * steps[..., None], C[0].float(), B[0].float(), A * steps, None)
    return (output if D is None else output + D[:, None] * inputs)[None]


def _mamba_scan(
    mixer: Mixer,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    inputs, steps = hidden_states[0].T.float(), _time_steps(dt[0].T, delta_bias, delta_softplus)
    output = mixer.carry("scan", tuple(A.shape), inputs * steps, C[0].T.float(), B[0].T.float(), steps, A)
    output = output if D is None else output + D * inputs
    return (output if z is None else output * silu(z[0].T)).T[None].to(hidden_states.dtype)


def _time_steps(steps: Tensor, bias: Tensor | None, positive: bool) -> Tensor:
    steps = steps.float() if bias is None else steps.float() + bias
    return softplus(steps) if positive else steps


_RECURRENT: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _mamba_scan,
}
