"""Matrix products of tiled rows and packed weights."""

from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .compiler import Definition, kernel
from .finish import Target, finish
from .inner_loop import Walk, multiply
from .matrix_loops import BAND, matrix_product, room_floats
from .matrix_unit import IN_USE
from .packing import Matrices
from .simd import (
    LANES,
    Pointer,
    as_bfloat16,
    at,
    emitting,
    fma,
    item_bytes,
    largest,
    load,
    maximum,
    pointer,
    splat,
    store,
    total,
)
from .team import Member, claim, claim_rows
from .tiles import GROUP, PANEL, ROWS, TILE, Buffers, Floats, round_up, row_of

_BLOCK_BYTES = 300_000  # of rows, which stay in a core's own cache while the weights stream past
_FEWEST_TILES = 36 // ROWS  # with fewer rows than this in a block, memory cannot bring the weights fast enough
_NEAR_BYTES = 2048  # with one tile, fetch only just ahead
_LARGEST_INT16 = 32767


class Scratch(NamedTuple):
    sums: Floats  # a row for each thread
    operand: NDArray[np.int16]  # the left side as the matrix unit reads it, or else in int16 for int8 weights
    scales: Floats  # of the int16 rows, each in every lane


def scratch(threads: int, rows: int, inputs: int, buffer: Buffers) -> Scratch:
    """For products of up to so many rows and inputs."""
    return Scratch(
        buffer("sums", threads * (room_floats(inputs) if IN_USE else 2 * TILE), np.float32).reshape(threads, -1),
        buffer("operand", round_up(rows, BAND) * inputs, np.int16),
        buffer("scales", rows * LANES, np.float32),
    )


@kernel
def product(
    member: Member, target: Target, left: Pointer, rows: int, matrices: Matrices, index: int, room: Scratch
) -> None:
    """A tiled `left` times one of the matrices, plus its bias."""
    if IN_USE:
        weights, segments = pointer(matrices.weights), matrices.weights.shape[3]
        if item_bytes(left) == 2 and (item_bytes(weights) == 1 or (item_bytes(weights) == 2 and segments % 2 == 0)):
            own, bands = pointer(room.sums[member.number]), as_bfloat16(pointer(room.operand))
            matrix_product(member, target, left, rows, matrices, index, own, bands)
            return
    _vector_product(member, target, left, rows, matrices, index, room)


@kernel
def _vector_product(
    member: Member, target: Target, left: Pointer, rows: int, matrices: Matrices, index: int, room: Scratch
) -> None:
    _, _, panels, segments, stride = matrices.weights.shape
    weights, biases = pointer(matrices.weights[index]), pointer(matrices.biases[index])
    sums, scales = pointer(room.sums[member.number]), pointer(room.scales)
    quantized = item_bytes(weights) == 1
    inputs, strip_size = segments * (GROUP if quantized else LANES), segments * stride
    if quantized:
        for row in claim_rows(member, rows):
            integers = at(pointer(room.operand), row // ROWS * ROWS * inputs + row % ROWS * GROUP)
            _quantize_row(integers, at(scales, row * LANES), row_of(left, inputs, row), inputs)
    operand = _operand(weights, left, pointer(room.operand))

    tiles = (rows + ROWS - 1) // ROWS
    at_once = max(_FEWEST_TILES, _BLOCK_BYTES // (ROWS * inputs * item_bytes(operand)))
    blocks = (tiles + at_once - 1) // at_once
    runs = min(panels, member.threads)  # the weights stream from memory, which long runs do best
    for part in claim(member, blocks * runs):
        block, run = part // runs, part % runs
        first, count = tiles * block // blocks, tiles * (block + 1) // blocks - tiles * block // blocks
        for panel in range(panels * run // runs, panels * (run + 1) // runs):
            strip = at(weights, panel * strip_size)
            for tile in range(first, first + count):
                # Each tile fetches its share of the next panel, so that memory is busy all the time.
                ahead = strip_size + strip_size * (tile - first) // count
                if count == 1:
                    ahead = _NEAR_BYTES // item_bytes(weights)
                height, walk = min(ROWS, rows - tile * ROWS), Walk(segments, stride, ahead, stride // count - stride)
                source = at(operand, tile * ROWS * inputs)
                multiply(sums, False, source, height, strip, at(strip, panels * strip_size), None, walk)
                for row in range(height):
                    scale = load(at(scales, (tile * ROWS + row) * LANES)) if quantized else splat(1)
                    low = fma(load(at(sums, row * LANES)), scale, load(at(biases, panel * PANEL)))
                    high = fma(load(at(sums, TILE + row * LANES)), scale, load(at(biases, panel * PANEL + LANES)))
                    finish(target, low, high, tile, row, panel, panels * PANEL)


@kernel
def _quantize_row(integers: Pointer, scale: Pointer, source: Pointer, width: int) -> None:
    """16 bits, since a row's few large values would leave too little of 8 for the others."""
    peak, not_finite = splat(1e-30), splat(0)
    for segment in range(width // LANES):
        value = load(at(source, segment * TILE))
        peak, not_finite = maximum(peak, maximum(value, splat(0) - value)), fma(value, splat(0), not_finite)
    step = largest(peak) / splat(_LARGEST_INT16)
    store(scale, step + total(not_finite))  # integers cannot hold a NaN, so the scale does
    steps_per_unit = splat(1) / step
    for segment in range(width // LANES):
        place = at(integers, segment // 2 * 2 * TILE + segment % 2 * LANES)
        store(place, load(at(source, segment * TILE)) * steps_per_unit)


@intrinsic
def _operand(_: object, weights: types.CPointer, floats: types.CPointer, integers: types.CPointer) -> Definition:
    """`integers` for int8 weights, and else `floats`. A kernel's own `if` cannot choose between types."""
    if weights.dtype == types.int8:
        return integers(weights, floats, integers), emitting(lambda builder, *values: values[2])
    return floats(weights, floats, integers), emitting(lambda builder, *values: values[1])
