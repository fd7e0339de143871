"""What a product does with its sums."""

import math
from typing import NamedTuple

from .compiler import kernel
from .simd import LANES, Lanes, Pointer, at, exp, fma, load, splat, store
from .tiles import PANEL, ROWS, TILE

SET, ADD, PLAIN, SILU_GATE, GELU_GATE = range(5)
# GELU by tanh is x * sigmoid(x * (linear + cubic * x * x)), as SiLU is x * sigmoid(x).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class Target(NamedTuple):
    finish: int
    out: Pointer  # SET and ADD write it tiled, and PLAIN row by row
    gated: Pointer  # a gate writes activation(gate) * up here, tiled


@kernel
def finish(target: Target, low: Lanes, high: Lanes, tile: int, row: int, panel: int, columns: int) -> None:
    """One row of one panel."""
    if target.finish >= SILU_GATE:
        slope = splat(-1) if target.finish == SILU_GATE else fma(low * low, splat(-_GELU_CUBIC), splat(-_GELU_LINEAR))
        value = low * high / (splat(1) + exp(low * slope))
        store(at(target.gated, tile * ROWS * columns // 2 + panel * TILE + row * LANES), value)
        return
    place, step = at(target.out, tile * ROWS * columns + panel * 2 * TILE + row * LANES), TILE
    if target.finish == PLAIN:
        place, step = at(target.out, (tile * ROWS + row) * columns + panel * PANEL), LANES
    if target.finish == ADD:
        low, high = low + load(place), high + load(at(place, step))
    store(place, low)
    store(at(place, step), high)
