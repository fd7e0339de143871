"""Weights, laid out once as the strips that the products read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from .simd import LANES
from .tiles import GROUP, PANEL, SCALE_BYTES, SEGMENT, Elements, Floats, aligned, as_tensor, element_type, round_up

_PANELS_AT_ONCE = 8  # so that copies on the way stay in the cache, and take no fresh pages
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


def pack(into: Matrices, index: int, weight: Tensor | tuple[Tensor, Tensor], bias: Tensor | None) -> None:
    """`weight` is [outputs, inputs], or the two halves of a gated activation, which are then interleaved."""
    if bias is not None:
        into.biases[index, : len(bias)] = bias.float().numpy()
    places, rows = as_tensor(into.weights[index]).permute(1, 2, 0, 3).split(_PANELS_AT_ONCE), _PANELS_AT_ONCE * PANEL
    parts = weight.split(rows) if isinstance(weight, Tensor) else map(interleave, *(w.split(rows // 2) for w in weight))
    for part, strips in zip(parts, places, strict=True):
        padded = pad(part, (0, 0, 0, -len(part) % PANEL)) if len(part) % PANEL else part
        if strips.dtype == torch.int8:
            integers, scales = quantized(padded)
            _lay_out(scales.view(torch.int16), strips[..., :SCALE_BYTES].view(torch.int16))
            _lay_out(integers.contiguous().view(torch.int16), strips[..., SCALE_BYTES:].view(torch.int16))
        else:
            _lay_out(padded.to(strips.dtype).contiguous().view(torch.int32), strips.view(torch.int32))


def unpacked_rows(matrices: Matrices, rows: NDArray) -> Tensor:
    """Some outputs' weights in the first matrix, as they were packed. Not for int8."""
    strips = matrices.weights[0].view(np.int32)
    columns = strips.reshape(*strips.shape[:3], -1, LANES)[rows // LANES % 2, rows // PANEL, :, :, rows % LANES]
    return as_tensor(np.ascontiguousarray(columns).reshape(len(rows), -1).view(matrices.weights.dtype))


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


def _lay_out(matrix: Tensor, strips: Tensor) -> None:
    """Into [panels, segments, 2, elements]. Neighbouring inputs that stay side by side come as one wider element."""
    panels, segments = strips.shape[:2]
    split = matrix.view(panels, 2, LANES, segments, -1).permute(0, 3, 1, 4, 2)
    strips.unflatten(3, split.shape[3:]).copy_(split)
