"""The weights' products, and attention's, on the matrix unit. Strips are in its layout as they are."""

from collections.abc import Iterator
from typing import NamedTuple

from .compiler import kernel
from .finish import ADD, Target, finish
from .inner_loop import Walk
from .matrix_unit import (
    REGISTER_FLOATS,
    ROW_BYTES,
    UNIT_FLOATS,
    add_products,
    clear,
    forget_shapes,
    load_register,
    load_shapes,
    rows_of,
    set_shape,
    store_register,
)
from .packing import Matrices
from .simd import LANES, Pointer, as_bfloat16, at, doubled, item_bytes, load, pointer, prefetch, splat, store
from .team import Member, claim, claim_rows
from .tiles import CACHE_LINE, PANEL, ROWS, SCALE_BYTES, SEGMENT, TILE, row_of

BAND = 2 * LANES  # rows multiplied at once
STEP = 2 * LANES  # inputs multiplied at once
_REGISTER = LANES * STEP  # bfloat16 values
_BLOCK_BYTES = 1_000_000  # of rows: half of a core's own cache
_SPAN = 2048 // STEP  # steps; a wider matrix is added a span at a time, so that a block still has many rows
_NEAR_BYTES = 4096  # with one band, fetch only just ahead
_LEAD, _RING = 2, 4  # steps by which widening runs ahead, since a register cannot be loaded from a pending store
_SUMS, _WIDENED = UNIT_FLOATS, UNIT_FLOATS + 4 * REGISTER_FLOATS  # places in a thread's room


class _Sums(NamedTuple):
    """A band of one panel that waits to be finished."""

    first_row: int
    rows: int
    panel: int
    span: int


def room_floats(inputs: int) -> int:
    """A thread's unit, a band's sums, and a panel of int8 weights as bfloat16."""
    return _WIDENED + max(inputs, _RING * STEP) * PANEL // 2


@kernel
def matrix_product(
    member: Member,
    target: Target,
    left: Pointer,
    rows: int,
    matrices: Matrices,
    index: int,
    room: Pointer,
    bands: Pointer,
) -> None:
    """`bands` receives `left` as [rows / 16][steps][16][STEP]."""
    _, _, panels, segments, size = matrices.weights.shape
    weights, biases = pointer(matrices.weights[index]), pointer(matrices.biases[index])
    steps = segments if item_bytes(weights) == 1 else segments // 2
    inputs, strip_size = steps * STEP, segments * size
    for row in claim_rows(member, rows):
        source, place = row_of(left, inputs, row), at(bands, row // LANES * LANES * inputs + row % LANES * STEP)
        for segment in range(2 * steps):
            store(at(place, segment // 2 * _REGISTER + segment % 2 * LANES), load(at(source, segment * TILE)))

    stride, spans = strip_size // steps, (steps + _SPAN - 1) // _SPAN if target.finish == ADD else 1
    count, at_once = (rows + BAND - 1) // BAND, max(2, _BLOCK_BYTES * spans // (2 * BAND * inputs))
    blocks, runs = (count + at_once - 1) // at_once, min(panels, member.threads)
    for part in claim(member, blocks * runs):
        _shape_for_bands(room, rows)
        first_band, end_band = count * (part // runs) // blocks, count * (part // runs + 1) // blocks
        first_panel, end_panel = panels * (part % runs) // runs, panels * (part % runs + 1) // runs
        own_bands, own_panels, done = end_band - first_band, end_panel - first_panel, _Sums(0, 0, 0, 0)
        for turn in range(own_panels * spans):
            # A lone band reads the weights in order. Several keep one span of their rows in the cache.
            span, panel = (turn % spans, turn // spans) if own_bands == 1 else (turn // own_panels, turn % own_panels)
            start, end = steps * span // spans, steps * (span + 1) // spans
            low = at(weights, (first_panel + panel) * strip_size + start * stride)
            high = at(low, panels * strip_size)
            for band in range(own_bands):
                # Each band fetches its share of the next panel, so that memory is busy all the time.
                ahead = strip_size + (end - start) * stride * band // own_bands
                ahead = _NEAR_BYTES // item_bytes(weights) if own_bands == 1 else ahead
                walk = Walk(end - start, stride, ahead, stride // own_bands - stride)
                first_row = (first_band + band) * BAND
                upper, height = at(bands, first_row * inputs + start * _REGISTER), min(BAND, rows - first_row)
                # The vector units finish the band before, a row for each step, while the matrix unit works.
                for step in _multiply(room, upper, LANES * inputs, height, low, high, walk, band, own_bands):
                    _finish_rows(target, room, done, step, step + 1, biases, panels)
                _finish_rows(target, room, done, end - start, BAND, biases, panels)
                _store_band(room, height)
                done = _Sums(first_row, height, first_panel + panel, span)
        _finish_rows(target, room, done, 0, BAND, biases, panels)


@kernel
def _shape_for_bands(unit: Pointer, rows: int) -> None:
    """Registers 0 to 3 are the sums, 4 and 5 the upper and the lower rows, and 6 and 7 the strips."""
    upper, lower = min(LANES, rows), min(LANES, max(1, rows - LANES))
    forget_shapes(unit)
    set_shape(unit, 0, 4, upper, ROW_BYTES)
    set_shape(unit, 2, 3, lower, ROW_BYTES)
    set_shape(unit, 5, 5, lower, ROW_BYTES)
    set_shape(unit, 6, 7, LANES, ROW_BYTES)
    load_shapes(unit)


@kernel
def _multiply(
    unit: Pointer,
    upper: Pointer,
    to_lower: int,
    height: int,
    low: Pointer,
    high: Pointer,
    walk: Walk,
    band: int,
    bands: int,
) -> Iterator[int]:
    """Yields after each step. The first band widens int8 weights as it goes, and the others read what it left."""
    int8, widened = item_bytes(low) == 1, as_bfloat16(at(unit, _WIDENED))
    kept = _RING - 1 if bands == 1 else -1  # a lone band goes round in the innermost cache
    clear(unit, 0)
    clear(unit, 1)
    clear(unit, 2)
    clear(unit, 3)
    for step in range(-_LEAD if int8 else 0, walk.segments):
        if int8 and band == 0 and step + _LEAD < walk.segments:
            place, offset = at(widened, ((step + _LEAD) & kept) * 2 * _REGISTER), (step + _LEAD) * walk.stride
            _widen(place, at(low, offset))
            _widen(at(place, _REGISTER), at(high, offset))
        if step < 0:
            continue
        _fetch(low, high, walk.ahead + step * (walk.stride + walk.drift), walk.stride + walk.drift)
        place = at(widened, (step & kept) * 2 * _REGISTER)
        load_register(unit, 4, at(upper, step * _REGISTER))
        load_register(unit, 6, place if int8 else as_bfloat16(at(low, step * walk.stride)))
        add_products(unit, 0, 4, 6)
        load_register(unit, 7, at(place, _REGISTER) if int8 else as_bfloat16(at(high, step * walk.stride)))
        add_products(unit, 1, 4, 7)
        if height > LANES:
            load_register(unit, 5, at(upper, to_lower + step * _REGISTER))
            add_products(unit, 2, 5, 6)
            add_products(unit, 3, 5, 7)
        yield step


@kernel
def _widen(target: Pointer, segment: Pointer) -> None:
    """One int8 segment times its scales, as one register of bfloat16."""
    scales = load(as_bfloat16(segment))
    first, second = doubled(scales, 0), doubled(scales, 1)
    for offset in range(0, _REGISTER, STEP):
        store(at(target, offset), load(at(segment, SCALE_BYTES + offset)) * first)
        store(at(target, offset + LANES), load(at(segment, SCALE_BYTES + offset + LANES)) * second)


@kernel
def _fetch(low: Pointer, high: Pointer, start: int, elements: int) -> None:
    for offset in range(start, start + elements, CACHE_LINE // item_bytes(low)):
        prefetch(at(low, offset))
        prefetch(at(high, offset))


@kernel
def _store_band(unit: Pointer, height: int) -> None:
    """As [2 strips][BAND][16]."""
    store_register(unit, 0, at(unit, _SUMS))
    store_register(unit, 1, at(unit, _SUMS + 2 * REGISTER_FLOATS))
    if height > LANES:
        store_register(unit, 2, at(unit, _SUMS + REGISTER_FLOATS))
        store_register(unit, 3, at(unit, _SUMS + 3 * REGISTER_FLOATS))


@kernel
def _finish_rows(
    target: Target, room: Pointer, done: _Sums, start: int, end: int, biases: Pointer, panels: int
) -> None:
    own = at(biases, done.panel * PANEL)
    for offset in range(start, min(end, done.rows)):
        sums, row = at(room, _SUMS + offset * LANES), done.first_row + offset
        low = load(sums) + (splat(0) if done.span else load(own))
        high = load(at(sums, BAND * LANES)) + (splat(0) if done.span else load(at(own, LANES)))
        finish(target, low, high, row // ROWS, row % ROWS, done.panel, panels * PANEL)


@kernel
def multiply_tile(
    unit: Pointer,
    out: Pointer,
    adds: bool,
    left: Pointer,
    rows: int,
    first: Pointer,
    second: Pointer,
    table: Pointer | None,
    walk: Walk,
) -> None:
    """`inner_loop.multiply` in bfloat16, 16 inputs at a time, since that is a block of the KV store.

    Call `forget_shapes` before a phase's first.
    """
    if adds and not walk.segments:
        return
    if rows_of(unit, 0) != rows:
        set_shape(unit, 0, 1, rows, ROW_BYTES)
        set_shape(unit, 2, 3, rows, ROW_BYTES // 2)
        set_shape(unit, 4, 7, LANES // 2, ROW_BYTES)
        load_shapes(unit)
    if adds:
        load_register(unit, 0, out)
        load_register(unit, 1, at(out, TILE))
    else:
        clear(unit, 0)
        clear(unit, 1)
    for segment in range(walk.segments):
        offset = (segment if table is None else table[segment]) * walk.stride
        _fetch(first, second, offset + walk.ahead, SEGMENT)
        # Registers are not renamed, so two sets take turns: one is loaded while the other is read.
        if segment % 2:
            load_register(unit, 3, at(left, segment * TILE))
            load_register(unit, 6, at(first, offset))
            load_register(unit, 7, at(second, offset))
            add_products(unit, 0, 3, 6)
            add_products(unit, 1, 3, 7)
        else:
            load_register(unit, 2, at(left, segment * TILE))
            load_register(unit, 4, at(first, offset))
            load_register(unit, 5, at(second, offset))
            add_products(unit, 0, 2, 4)
            add_products(unit, 1, 2, 5)
    store_register(unit, 0, out)
    store_register(unit, 1, at(out, TILE))
