"""The one inner loop behind every product, attention's included, and the two layouts that it reads.

A tiled matrix is [rows / ROWS][width / 16][ROWS][16]: activations, queries and attention weights.
A strip is 16 output columns; one segment of it covers 16 inputs as [16][16], or in bfloat16 as [8][16][2].
Weights, keys and values are strips. In both layouts the loop reads memory in order, at fixed offsets.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from numpy.typing import NDArray

from .simd import FLOATS, LANES, WORDS, at, broadcast, call, kernel

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_WIDE = "+avx512f" in _FEATURES
_BFLOAT16_DOT = "+avx512bf16" in _FEATURES

ROWS = 12 if _WIDE else 6  # as many sums as the registers hold
TILE = ROWS * LANES
SEGMENT = LANES * LANES
PANEL = 2 * LANES  # columns computed at once
_CACHE_LINE = 64
_INDEX = ir.IntType(64)


def aligned(*shape: int, dtype: Any = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line, and take no memory until written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def elements(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor's own memory, as the kernels take it."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """The other way round."""
    return torch.from_numpy(array).view(torch.bfloat16 if array.dtype == np.uint16 else torch.float32)


def element_type(dtype: torch.dtype) -> Any:
    return np.uint16 if dtype == torch.bfloat16 else np.float32


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@kernel
def row_of(matrix: Any, width: int, row: int) -> Any:
    """A row of a tiled matrix. Its next 16 values lie TILE elements on."""
    return at(matrix, row // ROWS * ROWS * width + row % ROWS * LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


class _Loop:
    """Writes the loop out for a fixed number of rows, so that every sum stays in a register."""

    def __init__(self, builder: Any, left_type: Any, right_type: Any) -> None:
        self._builder = builder
        self._left_paired = left_type.dtype == types.uint16
        self._right_paired = right_type.dtype == types.uint16

    def emit(self, rows: int, out: Any, left: Any, strips: list[Any], walk: list[Any], table: Any) -> None:
        builder = self._builder
        segments, stride, ahead, drift = walk
        sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in strips] for _ in range(rows)]
        inputs_per_step = 2 if self._right_paired else 1
        with cgutils.for_range(builder, segments) as segment:
            block = segment.index if table is None else builder.load(builder.gep(table, [segment.index]))
            starts = [builder.gep(strip, [builder.mul(block, stride)]) for strip in strips]
            tile = builder.gep(left, [builder.mul(segment.index, _INDEX(TILE))])
            lead = builder.add(ahead, builder.mul(segment.index, drift))
            with cgutils.for_range(builder, _INDEX(LANES // inputs_per_step)) as step:
                depth = builder.mul(step.index, _INDEX(inputs_per_step))
                rights = [builder.gep(start, [builder.mul(depth, _INDEX(LANES))]) for start in starts]
                for right in rights:
                    self._prefetch(builder.gep(right, [lead]))
                self._step(sums, builder.gep(tile, [depth]), rights)
        for row, row_sums in enumerate(sums):
            for strip, cell in enumerate(row_sums):
                place = builder.gep(out, [_INDEX(strip * TILE + row * LANES)])
                builder.store(builder.load(cell), builder.bitcast(place, FLOATS.as_pointer()), align=4)

    def _step(self, sums: list[list[Any]], left: Any, rights: list[Any]) -> None:
        builder = self._builder
        columns = [builder.load(builder.bitcast(right, WORDS.as_pointer()), align=4) for right in rights]
        dot = self._left_paired and _BFLOAT16_DOT
        for half in range(2 if self._right_paired and not dot else 1):
            factors = columns if dot else [self._floats(column, self._right_paired, half) for column in columns]
            for row, row_sums in enumerate(sums):
                place = builder.gep(left, [_INDEX(row * LANES + (0 if self._left_paired else half))])
                value = broadcast(builder, builder.load(builder.bitcast(place, ir.IntType(32).as_pointer()), align=4))
                value = value if dot else self._floats(value, self._left_paired, half)
                for cell, factor in zip(row_sums, factors, strict=True):
                    if dot:
                        pairs = [builder.bitcast(words, _BFLOAT_PAIRS) for words in (value, factor)]
                        added = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(cell), *pairs)
                    else:
                        added = call(builder, "llvm.fmuladd.v16f32", FLOATS, value, factor, builder.load(cell))
                    builder.store(added, cell)

    def _floats(self, words: Any, paired: bool, half: int) -> Any:
        """A bfloat16 is the top half of a float32, so widening one is exact and costs one instruction."""
        if paired:
            words = self._builder.and_(words, WORDS(-(2**16))) if half else self._builder.shl(words, WORDS(16))
        return self._builder.bitcast(words, FLOATS)

    def _prefetch(self, address: Any) -> None:
        read, into_second_level, data = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        address = self._builder.bitcast(address, cgutils.voidptr_t)
        call(self._builder, "llvm.prefetch.p0", ir.VoidType(), address, read, into_second_level, data)


@intrinsic
def _multiply(_: Any, out: Any, left: Any, first: Any, second: Any, table: Any, rows: Any, walk: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, tile, *strips, blocks, count, steps = values
        loop, end = _Loop(builder, left, first), builder.append_basic_block("end")
        switch = builder.switch(count, end)
        for size in range(1, ROWS + 1):
            case = builder.append_basic_block(f"rows{size}")
            switch.add_case(size, case)
            builder.position_at_end(case)
            for start, group in enumerate([strips] if _WIDE else [strips[:1], strips[1:]]):
                place = builder.gep(target, [_INDEX(start * TILE)])
                table_or_none = None if table == types.none else blocks
                loop.emit(size, place, tile, group, cgutils.unpack_tuple(builder, steps), table_or_none)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(out, left, first, second, table, types.int64, types.UniTuple(types.int64, 4)), emit


@kernel
def multiply(out: Any, left: Any, first: Any, second: Any, table: Any, rows: int, walk: Any) -> None:
    """`rows` of a tile times two strips, into two float32 tiles at `out`.

    `walk` is (segments, stride, ahead, drift). Segment i of a strip lies i * stride elements on, or
    table[i] * stride. Meanwhile the memory ahead + i * drift elements further on is fetched.
    """
    _multiply(out, left, first, second, table, rows, walk)
