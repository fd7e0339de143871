"""The two layouts that every product reads, and the arrays that hold them.

A tiled matrix is [rows / ROWS][width / 16][ROWS][16]: activations, queries and attention weights.
A strip is 16 output columns; one segment of it covers 16 inputs as [16][16], or in bfloat16 as [8][16][2].
Weights, keys and values are strips. In both layouts the loop reads memory in order, at fixed offsets.

In int8 a segment covers 32 inputs: each column's bfloat16 scale, and then [16][16][2].
The tiles that it is multiplied by are int16, as [rows / ROWS][width / 32][ROWS][32].
"""

import threading

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from .compiler import FEATURES, kernel
from .simd import LANES, Pointer, at

WIDE = "+avx512bw" in FEATURES
ROWS = 12 if WIDE else 6  # as many sums as the registers hold
TILE = ROWS * LANES
SEGMENT = LANES * LANES
PANEL = 2 * LANES  # columns computed at once
GROUP = 2 * LANES  # int8 weights that share a scale
SCALE_BYTES = 2 * LANES
CACHE_LINE = 64

_ELEMENT_TYPES: dict[torch.dtype, type[np.generic]] = {
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.int8: np.int8,
}

Floats = NDArray[np.float32]
Elements = NDArray[np.generic]  # float32, bfloat16 as uint16, or int8


def aligned(*shape: int, dtype: DTypeLike = np.float32) -> NDArray:
    """Zeros that start on a cache line, and take no memory until written. A few bytes before them can be read."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    return raw[CACHE_LINE - raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


class Buffers(threading.local):
    """Aligned arrays that a thread keeps between steps: fresh memory would cost a page fault every 4 KiB."""

    def __init__(self) -> None:
        self._kept: dict[str, NDArray] = {}

    def __call__(self, name: str, size: int, dtype: DTypeLike = np.float32) -> NDArray:
        if name not in self._kept or len(self._kept[name]) < size:
            self._kept[name] = aligned(2 * size, dtype=dtype)
        return self._kept[name][:size]


def elements(tensor: torch.Tensor) -> NDArray:
    """The tensor's own memory, as the kernels take it."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: Elements) -> torch.Tensor:
    """The other way round."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def element_type(dtype: torch.dtype) -> type[np.generic]:
    return _ELEMENT_TYPES[dtype]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@kernel
def row_of(matrix: Pointer, width: int, row: int) -> Pointer:
    """A row of a tiled matrix. Its next 16 values lie TILE elements on."""
    return at(matrix, row // ROWS * ROWS * width + row % ROWS * LANES)
