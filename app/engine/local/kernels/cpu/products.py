"""Matrix products against weights laid out once as strips."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from .simd import LANES, at, exp, kernel, load, pointer, splat, store
from .team import claim
from .tiles import PANEL, ROWS, SEGMENT, TILE, as_tensor, multiply

# What becomes of a finished tile.
SET, ADD, GATE, PLAIN = range(4)

_BLOCK_TILES = 16  # row tiles that stay in cache while the weights stream past
_PACKED_AT_ONCE = 4096  # outputs; a whole vocabulary would take two more copies of it
_NEAR_BYTES = 4096  # with one tile, fetch only just ahead


def storage_dtype(weights: list[Tensor]) -> torch.dtype:
    """bfloat16 if that loses nothing, as for most checkpoints: half the memory to read, whatever the arithmetic."""
    exact = all(w.dtype == torch.bfloat16 or torch.equal(w.bfloat16().to(w.dtype), w) for w in weights)
    return torch.bfloat16 if exact else torch.float32


def pack(weight: Tensor, dtype: torch.dtype, into: NDArray[Any]) -> None:
    """[outputs, inputs] as [panel][segment][2 strips], with outputs padded to whole panels."""
    inputs, pair = weight.shape[1], 2 if dtype == torch.bfloat16 else 1
    for part, place in zip(weight.split(_PACKED_AT_ONCE), as_tensor(into).split(_PACKED_AT_ONCE * inputs), strict=True):
        padded = pad(part.to(dtype), (0, 0, 0, -len(part) % PANEL))
        split = padded.reshape(-1, 2, LANES, inputs // LANES, LANES // pair, pair).permute(0, 3, 1, 4, 2, 5)
        place.view(split.shape).copy_(split)


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Sixteen outputs of each in turn, so that one panel holds both halves of a gated activation."""
    return torch.stack([gate.unflatten(0, (-1, LANES)), up.unflatten(0, (-1, LANES))], 1).flatten(0, 2)


@kernel
def product(member: Any, outputs: Any, finish: int, left: Any, weights: Any, bias: Any, rows: int, sums: Any) -> None:
    """A tiled `left` times packed weights, plus a bias.

    `outputs` is a float32 target and one of the type of `left`. SET and ADD write the first, tiled, and PLAIN
    writes it row by row. GATE writes silu(gate) * up to the second.
    """
    inputs, columns = len(weights) // len(bias), len(bias)
    tiles, panels = (rows + ROWS - 1) // ROWS, columns // PANEL
    blocks = (tiles + _BLOCK_TILES - 1) // _BLOCK_TILES
    runs = min(panels, member[2])  # the weights stream from memory, which long runs do best
    for part in claim(member, blocks * runs):
        block, run = part // runs, part % runs
        first, count = tiles * block // blocks, tiles * (block + 1) // blocks - tiles * block // blocks
        for panel in range(panels * run // runs, panels * (run + 1) // runs):
            strip = at(pointer(weights), panel * PANEL * inputs)
            for tile in range(first, first + count):
                # Each tile fetches its share of the next panel, so that memory is busy all the time.
                ahead = PANEL * inputs + PANEL * inputs * (tile - first) // count
                drift = 2 * SEGMENT // count - 2 * SEGMENT
                if count == 1:
                    ahead = _NEAR_BYTES // weights.itemsize
                height = min(ROWS, rows - tile * ROWS)
                walk = (inputs // LANES, 2 * SEGMENT, ahead, drift)
                multiply(sums, at(left, tile * ROWS * inputs), strip, at(strip, SEGMENT), None, height, walk)
                _finish(outputs, finish, sums, at(pointer(bias), panel * PANEL), tile, height, panel, columns)


@kernel
def _finish(outputs: Any, finish: int, sums: Any, bias: Any, tile: int, height: int, panel: int, columns: int) -> None:
    floats, gated = outputs
    first_bias, second_bias = load(bias), load(at(bias, LANES))
    for row in range(height):
        first, second = load(at(sums, row * LANES)) + first_bias, load(at(sums, TILE + row * LANES)) + second_bias
        if finish == GATE:
            value = first * second / (splat(1) + exp(splat(0) - first))
            store(at(gated, tile * ROWS * columns // 2 + panel * TILE + row * LANES), value)
            continue
        place, step = at(floats, tile * ROWS * columns + panel * 2 * TILE + row * LANES), TILE
        if finish == PLAIN:
            place, step = at(floats, (tile * ROWS + row) * columns + panel * PANEL), LANES
        if finish == ADD:
            first, second = first + load(place), second + load(at(place, step))
        store(place, first)
        store(at(place, step), second)
