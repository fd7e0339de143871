"""Attention that reads the KV store in place.

One block holds, for each key head, its keys as one strip and then its values as one strip per 16 of the head's width.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...step import BLOCK_TOKENS
from .rows import copy_row
from .simd import LANES, at, exp, item_bytes, keep_lanes, kernel, largest, load, maximum, scatter, splat, store, total
from .team import claim
from .tiles import PANEL, ROWS, SEGMENT, TILE, aligned, multiply, row_of

assert BLOCK_TOKENS == LANES
NO_WINDOW = 2**30
_SPLIT_HEADS_BELOW = 4  # with fewer runs than this per thread, each head is a part of its own


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    scale: float

    @property
    def block_elements(self) -> int:
        return self.keys * 2 * self.width * BLOCK_TOKENS


def scratch(threads: int, heads: Heads, longest: int, dtype: Any) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """For each thread: sums and scores in float32, queries and attention weights in the store's type."""
    tiles = longest // LANES + 5 + heads.width // LANES
    return aligned(threads, tiles * TILE), aligned(threads, tiles * TILE, dtype=dtype)


def query_runs(table_starts: NDArray[np.int64], sharing: int) -> NDArray[np.int64]:
    """Cuts the (token, head) pairs of one key head into runs of at most a tile, each within one sequence."""
    owners = np.repeat(table_starts, sharing)
    places = np.arange(len(owners)) - owners.searchsorted(owners)
    return np.append(np.flatnonzero(places % ROWS == 0), len(owners))


@kernel
def store_kv(layer_store: Any, heads: Heads, qkv_row: Any, slots: Any, row: int) -> None:
    """Writes one token's keys and values, which follow its queries in a tiled row."""
    slot, half, segments = slots[row], heads.width * LANES, heads.width // LANES
    offset, pair = slot % LANES, 4 // item_bytes(layer_store)
    # Unused values are multiplied by zero, so whatever a new block held before, perhaps NaN, has to go.
    ends_chunk = row + 1 == len(slots) or slots[row + 1] != slot + 1
    clear_until = LANES if ends_chunk and row >= offset and slots[row - offset] == slot - offset else 0
    for head in range(heads.keys):
        keys = at(layer_store, (slot // LANES * heads.keys + head) * 2 * half)
        for segment in range(segments):
            key = load(at(qkv_row, ((heads.queries + head) * segments + segment) * TILE))
            scatter(at(keys, segment * SEGMENT + offset * pair), 2 * LANES, 1 if pair == 2 else LANES, key)
            value = load(at(qkv_row, ((heads.queries + heads.keys + head) * segments + segment) * TILE))
            for token in range(offset, max(offset + 1, clear_until)):
                place = at(keys, half + segment * SEGMENT + token // pair * pair * LANES + token % pair)
                scatter(place, 2 * pair, pair, value if token == offset else splat(0))


@kernel
def attend(member: Any, out: Any, qkv: Any, layer_store: Any, heads: Heads, window: int, plan: Any, room: Any) -> None:
    """`plan` is (rows, their `query_runs`, positions, table starts, table). Row i of `out` answers rows[i]."""
    runs = len(plan[1]) - 1
    split = heads.keys if runs < _SPLIT_HEADS_BELOW * member[2] else 1
    for part in claim(member, runs * split):
        for head in range(part % split, heads.keys, split):
            _attend_run(out, qkv, layer_store, heads, window, plan, room, part // split, head)


@kernel
def _attend_run(
    out: Any, qkv: Any, layer_store: Any, heads: Heads, window: int, plan: Any, room: Any, run: int, head: int
) -> None:
    rows, cuts, positions, table_starts, table = plan
    sharing, segments, half = heads.queries // heads.keys, heads.width // LANES, heads.width * LANES
    start, height = cuts[run], cuts[run + 1] - cuts[run]
    sums, totals, scores = room[0], at(room[0], 2 * TILE), at(room[0], 3 * TILE)
    queries, weights = room[1], at(room[1], segments * TILE)
    for query in range(height):
        token, own = (start + query) // sharing, head * sharing + (start + query) % sharing
        source = at(row_of(qkv, (heads.queries + 2 * heads.keys) * heads.width, rows[token]), own * segments * TILE)
        copy_row(at(queries, query * LANES), TILE, source, TILE, heads.width)

    first_row, last_row = rows[start // sharing], rows[(start + height - 1) // sharing]
    skipped = max(0, positions[first_row] - window + 1) // LANES
    count = positions[last_row] // LANES + 1 - skipped
    blocks, stride = at(table, table_starts[first_row] + skipped), heads.keys * 2 * half
    keys = at(layer_store, head * 2 * half)
    # Reading keys fetches the values behind them, and reading those fetches the next head's keys.
    for block in range(0, count, 2):
        first, second = at(keys, blocks[block] * stride), at(keys, blocks[min(block + 1, count - 1)] * stride)
        multiply(at(scores, block * TILE), queries, first, second, None, height, (segments, SEGMENT, half, 0))

    for query in range(height):
        newest = positions[rows[(start + query) // sharing]] - skipped * LANES
        place = query * LANES
        store(at(totals, place), _weigh(at(weights, place), at(scores, place), count, newest, window, heads.scale))

    for panel in range(heads.width // PANEL):
        values = at(keys, half + panel * 2 * SEGMENT)
        multiply(sums, weights, values, at(values, SEGMENT), blocks, height, (count, stride, half, 0))
        for query in range(height):
            token, own = (start + query) // sharing, head * sharing + (start + query) % sharing
            target = at(row_of(out, heads.queries * heads.width, token), (own * segments + 2 * panel) * TILE)
            share = splat(1) / load(at(totals, query * LANES))
            store(target, load(at(sums, query * LANES)) * share)
            store(at(target, TILE), load(at(sums, TILE + query * LANES)) * share)


@kernel
def _weigh(weights: Any, scores: Any, count: int, newest: int, window: int, scale: float) -> Any:
    """The numerators of one query's softmax. Returns their sum."""
    hidden = splat(-np.inf)
    peak = hidden
    for block in range(count):
        value, last = load(at(scores, block * TILE)), newest - block * LANES
        if last < LANES or last >= window:
            value = keep_lanes(value, last - window + 1, last, hidden)
            store(at(scores, block * TILE), value)
        peak = maximum(peak, value)
    peak, added = largest(peak), splat(0)
    for block in range(count):
        weight = exp((load(at(scores, block * TILE)) - peak) * splat(scale))
        store(at(weights, block * TILE), weight)
        added = added + weight
    return total(added)
