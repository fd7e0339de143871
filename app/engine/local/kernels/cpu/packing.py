"""Weights, laid out once as the strips that the products read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .simd import LANES
from .tiles import GROUP, PANEL, SCALE_BYTES, SEGMENT, Elements, Floats, aligned, as_tensor, element_type, round_up

_PANELS_AT_ONCE = 128  # a whole vocabulary would take two more copies of it
_LARGEST_INT8 = 127


class Matrices(NamedTuple):
    """Linear layers of one shape, with their outputs padded to whole panels."""

    # [matrices, 2 strips, panels, segments, elements]: two runs of memory in order, which the CPU fetches by itself
    weights: Elements
    biases: Floats  # [matrices, columns]


def storage_dtype(weights: Sequence[Tensor]) -> torch.dtype:
    """bfloat16 if that loses nothing, as for most checkpoints: half the memory to read, whatever the arithmetic."""
    parts = (part for weight in weights for part in weight.split(_PANELS_AT_ONCE * PANEL))
    exact = all(part.dtype == torch.bfloat16 or torch.equal(part.bfloat16().to(part.dtype), part) for part in parts)
    return torch.bfloat16 if exact else torch.float32


def empty_matrices(count: int, outputs: int, inputs: int, dtype: torch.dtype) -> Matrices:
    columns = round_up(outputs, PANEL)
    segments, size = (
        (inputs // GROUP, SCALE_BYTES + GROUP * LANES) if dtype == torch.int8 else (inputs // LANES, SEGMENT)
    )
    weights = aligned(count, 2, columns // PANEL, segments, size, dtype=element_type(dtype))
    return Matrices(weights, aligned(count, columns))


def pack(into: Matrices, index: int, weight: Tensor, bias: Tensor | None) -> None:
    """`weight` is [outputs, inputs]."""
    if bias is not None:
        into.biases[index, : len(bias)] = bias.float().numpy()
    places = as_tensor(into.weights[index]).permute(1, 2, 0, 3).split(_PANELS_AT_ONCE)
    for part, strips in zip(weight.split(_PANELS_AT_ONCE * PANEL), places, strict=True):
        padded = pad(part, (0, 0, 0, -len(part) % PANEL))
        if strips.dtype == torch.int8:
            integers, scales = quantized(padded)
            _lay_out(scales.view(torch.int8), strips[..., :SCALE_BYTES], 2)
            _lay_out(integers, strips[..., SCALE_BYTES:], 2)
        else:
            _lay_out(padded, strips, 4 // strips.itemsize)


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest int8 values, and a bfloat16 scale for each GROUP of them along the inputs.

    Stored states and verifiers depend on this rounding: another needs another name in the fingerprint.
    """
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2) / _LARGEST_INT8).bfloat16()
    steps = (groups / scales[..., None].float()).nan_to_num_()  # a group of zeros has the scale 0
    return steps.round_().clamp_(-_LARGEST_INT8, _LARGEST_INT8).to(torch.int8).flatten(1), scales.contiguous()


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Sixteen outputs of each in turn, so that one panel holds both halves of a gated activation."""
    return torch.stack([gate.unflatten(0, (-1, LANES)), up.unflatten(0, (-1, LANES))], 1).flatten(0, 2)


def _lay_out(matrix: Tensor, strips: Tensor, together: int) -> None:
    """Into [panels, segments, 2, elements], with so many neighbouring inputs of each column side by side."""
    panels, segments = strips.shape[:2]
    split = matrix.reshape(panels, 2, LANES, segments, -1, together).permute(0, 3, 1, 4, 2, 5)
    strips.unflatten(3, split.shape[3:]).copy_(split)
