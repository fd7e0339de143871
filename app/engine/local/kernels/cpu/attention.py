"""Attention that reads the KV store in place.

One block holds, for each key head, its keys as one strip and then its values as one strip per 16 of the head's width.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...step import BLOCK_TOKENS
from ..batch import Indices
from .attention_plan import Piece, Plan, Run
from .compiler import kernel
from .inner_loop import Walk, multiply
from .matrix_loops import multiply_tile
from .matrix_unit import IN_USE, UNIT_FLOATS, forget_shapes
from .rows import copy_row
from .simd import (
    LANES,
    Lanes,
    Pointer,
    at,
    exp,
    item_bytes,
    keep_lanes,
    largest,
    load,
    maximum,
    pointer,
    scatter,
    splat,
    store,
    total,
)
from .team import Member, claim
from .tiles import PANEL, SEGMENT, TILE, Elements, Floats, aligned, row_of

assert BLOCK_TOKENS == LANES
NO_WINDOW = 2**30


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    scale: float

    @property
    def block_elements(self) -> int:
        return self.keys * 2 * self.width * BLOCK_TOKENS


class Layer(NamedTuple):
    """What one layer's attention reads and writes."""

    out: Pointer  # tiled, with a row for each of the plan's
    qkv: Pointer  # tiled, with a row for each token of the batch
    store: Pointer
    heads: Heads
    window: int


class Scratch(NamedTuple):
    """A row for each thread."""

    floats: Floats  # the matrix unit's own, two tiles of sums, one of denominators, and one of scores for each block
    narrow: Elements  # in the store's type: the queries, and a tile of attention weights for each block


def scratch(threads: int, heads: Heads, longest: int, dtype: DTypeLike) -> Scratch:
    tiles = longest // LANES + 5 + heads.width // LANES
    return Scratch(aligned(threads, UNIT_FLOATS + tiles * TILE), aligned(threads, tiles * TILE, dtype=dtype))


@kernel
def store_kv(layer_store: Pointer, heads: Heads, qkv_row: Pointer, slots: Indices, row: int) -> None:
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
def attend(member: Member, layer: Layer, plan: Plan, room: Scratch) -> None:
    floats, narrow = pointer(room.floats[member.number]), pointer(room.narrow[member.number])
    runs, split = len(plan.runs), layer.heads.keys if plan.head_by_head else 1
    forget_shapes(floats)
    for part in claim(member, runs * split):
        for head in range(part // runs, layer.heads.keys, split):
            _attend_run(layer, plan, plan.runs[part % runs], head, floats, narrow)


@kernel
def _attend_run(layer: Layer, plan: Plan, run: Run, head: int, unit: Pointer, narrow: Pointer) -> None:
    """The whole tile goes through the shared blocks, and then each piece through its own.

    A piece's sums go on from the shared ones, so sharing changes no bit of the result.
    """
    heads = layer.heads
    sharing, segments, half = heads.queries // heads.keys, heads.width // LANES, heads.width * LANES
    sums, totals, scores = at(unit, UNIT_FLOATS), at(unit, UNIT_FLOATS + 2 * TILE), at(unit, UNIT_FLOATS + 3 * TILE)
    queries, weights = narrow, at(narrow, segments * TILE)
    keys, stride = at(layer.store, head * 2 * half), heads.keys * 2 * half
    # Blocks are counted from the first that a window lets any query see.
    skipped = max(0, run.earliest - layer.window + 1) // LANES
    shared, table = max(0, run.shared_blocks - skipped), at(pointer(plan.table), skipped)
    shared_table = at(table, plan.pieces[run.first_piece].table_start)

    for index in range(run.first_piece, run.end_piece):
        piece = plan.pieces[index]
        for offset in range(piece.height):
            token, own = (piece.first_query + offset) // sharing, (piece.first_query + offset) % sharing
            row = row_of(layer.qkv, (heads.queries + 2 * heads.keys) * heads.width, plan.rows[token])
            source = at(row, (head * sharing + own) * segments * TILE)
            copy_row(at(queries, (piece.place + offset) * LANES), TILE, source, TILE, heads.width)

    _score(unit, scores, queries, run.height, keys, heads, shared_table, 0, shared)
    for index in range(run.first_piece, run.end_piece):
        piece = plan.pieces[index]
        place, count = piece.place * LANES, piece.blocks - skipped
        own_table = at(table, piece.table_start)
        _score(unit, at(scores, place), at(queries, place), piece.height, keys, heads, own_table, shared, count)
        for offset in range(piece.height):
            newest = plan.positions[plan.rows[(piece.first_query + offset) // sharing]] - skipped * LANES
            place = (piece.place + offset) * LANES
            added = _weigh(at(weights, place), at(scores, place), count, newest, layer.window, heads.scale)
            store(at(totals, place), added)

    ahead = half if head + 1 < heads.keys else 0  # past the last head lies another block, of any sequence
    for panel in range(heads.width // PANEL):
        low = at(keys, half + panel * 2 * SEGMENT)
        high = at(low, SEGMENT)
        _multiply(unit, sums, False, weights, run.height, low, high, shared_table, Walk(shared, stride, ahead, 0))
        for index in range(run.first_piece, run.end_piece):
            piece = plan.pieces[index]
            place, walk = piece.place * LANES, Walk(piece.blocks - skipped - shared, stride, ahead, 0)
            own_weights, own_table = at(weights, shared * TILE + place), at(table, piece.table_start + shared)
            _multiply(unit, at(sums, place), True, own_weights, piece.height, low, high, own_table, walk)
            _write_panel(layer, piece, head, panel, at(sums, place), at(totals, place))


@kernel
def _score(
    unit: Pointer,
    scores: Pointer,
    queries: Pointer,
    height: int,
    keys: Pointer,
    heads: Heads,
    table: Pointer,
    start: int,
    end: int,
) -> None:
    """Reading keys fetches the values behind them, and reading those fetches the next head's keys."""
    half = heads.width * LANES
    stride, walk = heads.keys * 2 * half, Walk(heads.width // LANES, SEGMENT, half, 0)
    for block in range(start, end, 2):
        first, second = at(keys, table[block] * stride), at(keys, table[min(block + 1, end - 1)] * stride)
        _multiply(unit, at(scores, block * TILE), False, queries, height, first, second, None, walk)


@kernel
def _multiply(
    unit: Pointer,
    out: Pointer,
    adds: bool,
    left: Pointer,
    rows: int,
    low: Pointer,
    high: Pointer,
    table: Pointer | None,
    walk: Walk,
) -> None:
    if IN_USE:  # noqa: SIM102  # numba drops this branch before it compiles what is in it
        if item_bytes(left) == 2:
            multiply_tile(unit, out, adds, left, rows, low, high, table, walk)
            return
    multiply(out, adds, left, rows, low, high, table, walk)


@kernel
def _write_panel(layer: Layer, piece: Piece, head: int, panel: int, sums: Pointer, totals: Pointer) -> None:
    heads = layer.heads
    sharing, segments = heads.queries // heads.keys, heads.width // LANES
    for offset in range(piece.height):
        token, own = (piece.first_query + offset) // sharing, head * sharing + (piece.first_query + offset) % sharing
        target = at(row_of(layer.out, heads.queries * heads.width, token), (own * segments + 2 * panel) * TILE)
        share = splat(1) / load(at(totals, offset * LANES))
        store(target, load(at(sums, offset * LANES)) * share)
        store(at(target, TILE), load(at(sums, TILE + offset * LANES)) * share)


@kernel
def _weigh(weights: Pointer, scores: Pointer, count: int, newest: int, window: int, scale: float) -> Lanes:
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
