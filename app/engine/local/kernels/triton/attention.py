"""Flash attention over the KV store, read in place.

A pair is one token and one of the query heads that share a head of keys, numbered row * GROUP + head. A tile is a run
of one chunk's pairs, given as its first and its last. Grouped heads thus read their keys once, whatever their number.
"""

import triton
import triton.language as tl

from .launch import INTERPRETED

_UPCAST = tl.constexpr(INTERPRETED)  # the interpreter multiplies bfloat16 as integers


@triton.jit
def _product(left, right):
    if _UPCAST:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")  # the default rounds float32 to 10 bits


# Triton would otherwise compile again for each alignment of the step's indices, and for each window.
@triton.jit(do_not_specialize=["tiles", "positions", "table_starts", "table", "window", "chunk"])
def attend(
    query,
    keys,
    values,  # None for latents, whose first VALUE_WIDTH numbers are the value
    output,
    log_totals,  # None, unless contexts are split: then `output` is [rows of the tiles, query heads, splits, width]
    sinks,
    tiles,
    positions,
    table_starts,
    table,
    scale,
    softcap,
    window,
    chunk,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    KEY_LANES: tl.constexpr,  # for a latent, only those past its value
    VALUE_LANES: tl.constexpr,
):
    """One program for each tile, head of keys, and split of the context."""
    tile, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, last = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    inside = first + tl.arange(0, TILE_PAIRS) <= last
    pairs = tl.minimum(first + tl.arange(0, TILE_PAIRS), last)
    heads = head * GROUP + pairs % GROUP
    places = pairs // GROUP * (HEADS * GROUP) + heads

    earliest = tl.load(positions + first // GROUP).to(tl.int32)
    start = tl.maximum(earliest - window + 1, earliest - earliest % chunk)
    stop = tl.load(positions + last // GROUP).to(tl.int32) + 1
    targets = places
    if log_totals is not None:
        share = tl.maximum((stop - start + splits - 1) // splits, SHORTEST_SPLIT)
        start += split * share
        stop = tl.minimum(stop, start + share)
        targets = (tile // ((GROUP + TILE_PAIRS - 1) // TILE_PAIRS) * (HEADS * GROUP) + heads) * splits + split
        if start >= stop:
            tl.store(log_totals + targets, float("-inf"), inside)
            return

    newest = tl.load(positions + pairs // GROUP).to(tl.int32)[:, None]
    oldest = tl.maximum(newest - window + 1, newest - newest % chunk)
    blocks = table + tl.load(table_starts + first // GROUP)
    key_lanes, value_lanes = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    queries = query + places[:, None] * KEY_WIDTH
    if values is None:
        key_lanes += VALUE_WIDTH
        asked_of_value = tl.load(queries + value_lanes, value_lanes < VALUE_WIDTH, 0.0).to(keys.dtype.element_ty)
    asked = tl.load(queries + key_lanes, key_lanes < KEY_WIDTH, 0.0).to(keys.dtype.element_ty)

    best = tl.full([TILE_PAIRS], -1e30, tl.float32)  # finite, since a pair may see none of a tile's keys
    total = tl.full([TILE_PAIRS], 0.0, tl.float32)
    mixed = tl.full([TILE_PAIRS, VALUE_LANES], 0.0, tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), best)
        total = tl.where(split == 0, total + 1, total)
    for begin in range(start, stop, TILE_KEYS):
        at = begin + tl.arange(0, TILE_KEYS)
        slots = tl.load(blocks + at // BLOCK_TOKENS, at < stop, 0) * BLOCK_TOKENS + at % BLOCK_TOKENS
        # What lies past `stop` is stale, and may be NaN, which a weight of zero would not cancel.
        cells, stored = (slots * HEADS + head)[:, None], (at < stop)[:, None]
        key = tl.load(keys + cells * KEY_WIDTH + key_lanes, stored & (key_lanes < KEY_WIDTH), 0.0)
        scores = _product(asked, tl.trans(key))
        if values is None:
            value = tl.load(keys + cells * KEY_WIDTH + value_lanes, stored & (value_lanes < VALUE_WIDTH), 0.0)
            scores += _product(asked_of_value, tl.trans(value))
        else:
            value = tl.load(values + cells * VALUE_WIDTH + value_lanes, stored & (value_lanes < VALUE_WIDTH), 0.0)
        scores *= scale
        if softcap is not None:
            scores = softcap * (2 / (1 + tl.exp(-2 * scores / softcap)) - 1)
        seen = (oldest <= at[None, :]) & (at[None, :] <= tl.minimum(newest, stop - 1))
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
        total = total * kept + tl.sum(weights, 1)
        mixed = mixed * kept[:, None] + _product(weights.to(value.dtype), value)
        best = higher

    cells = output + targets[:, None] * VALUE_WIDTH + value_lanes
    tl.store(cells, (mixed / total[:, None]).to(output.dtype.element_ty), inside[:, None] & (value_lanes < VALUE_WIDTH))
    if log_totals is not None:
        tl.store(log_totals + targets, best + tl.log(total), inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def merge(output, parts, log_totals, rows, splits, WIDTH: tl.constexpr, SPLITS: tl.constexpr, LANES: tl.constexpr):
    """Weighs the splits of one decoding row and query head by their shares of the softmax."""
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    each, lanes = tl.arange(0, SPLITS), tl.arange(0, LANES)
    places = (row * heads + head) * splits + each
    logs = tl.load(log_totals + places, each < splits, float("-inf"))
    written = (logs != float("-inf"))[:, None] & (lanes < WIDTH)[None, :]
    values = tl.load(parts + places[:, None] * WIDTH + lanes[None, :], written, 0.0)
    weights = tl.exp(logs - tl.max(logs, 0))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    cells = output + (tl.load(rows + row) * heads + head) * WIDTH + lanes
    tl.store(cells, merged.to(output.dtype.element_ty), lanes < WIDTH)
