"""RMS norm in one kernel. As models write it, it takes eight, and norms are over half of a step's launches."""

import inspect
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, padded

_CELLS = 2048  # narrow rows, such as heads, share a program


def fuse(module: Any) -> None:
    """Only where a probe shows that the module computes the same. One that accelerate has wrapped is left alone."""
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    plain = type(module).__name__.endswith("RMSNorm") and "forward" not in vars(module)
    if not (plain and isinstance(weight, Tensor) and weight.ndim == 1 and isinstance(epsilon, float)):
        return
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    # Off centre, to tell it from a layer norm; uneven, to tell it from a grouped one; and once as small as epsilon.
    ramp = torch.linspace(0.1, 2, len(weight), dtype=torch.float32, device=weight.device)
    probe = torch.stack([ramp, -ramp * epsilon**0.5])
    if module(probe.to(weight.dtype)).dtype != weight.dtype:
        return
    # With a weight of our own, since beside a large one an offset looks like rounding.
    expected = torch.func.functional_call(module, {"weight": ramp}, probe)
    for offset in (0.0, 1.0):  # Gemma and Qwen3.5 store the weight less one
        if torch.allclose(rms_norm(probe, ramp, offset, epsilon), expected.float(), rtol=1e-4):
            ours = partial(rms_norm, weight=weight, offset=offset, epsilon=epsilon)
            module.forward = partial(_where_alike, ours, module.forward, weight.dtype)


def _where_alike(ours: Any, own: Any, dtype: torch.dtype, hidden_states: Tensor) -> Tensor:
    """Models differ in the precision that they return for an input in another than their weight's."""
    return (ours if hidden_states.dtype == dtype else own)(hidden_states)


def rms_norm(inputs: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    width, output = len(weight), inputs.new_empty(inputs.shape)
    rows, lanes = inputs.numel() // width, padded(width)
    together = max(1, _CELLS // lanes)
    launch(
        _rms_norm,
        (triton.cdiv(rows, together),),
        *(inputs.contiguous(), output, weight, rows, offset, epsilon),
        WIDTH=width,
        ROWS=together,
        LANES=lanes,
        num_warps=4 if lanes <= _CELLS else 8,
    )
    return output


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    inputs, output, weight, count, offset, epsilon, WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr
):
    rows, lanes = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    cells, real = rows * WIDTH + lanes, (rows < count) & (lanes < WIDTH)
    values = tl.load(inputs + cells, real, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    values *= offset + tl.load(weight + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    tl.store(output + cells, values.to(output.dtype.element_ty), real)
