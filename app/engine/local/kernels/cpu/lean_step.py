"""A whole step of a Llama-like model in one compiled call. The residual stream stays in float32."""

from typing import Any, NamedTuple

from numba import prange

from .attention import Heads, attend, store_kv
from .products import ADD, GATE, PLAIN, SET, product
from .rows import copy_row, normalise, normalise_row
from .simd import LANES, at, kernel, load, pointer, store
from .team import claim_rows, entry_point, join
from .tiles import TILE, row_of


class Weights(NamedTuple):
    """Arrays with one row per layer, but for the last four. Matrices are packed."""

    attention_norm: Any
    qkv: Any
    qkv_bias: Any
    head_norms: Any  # the queries', then the keys'; empty if the model has none
    output: Any
    output_bias: Any
    mlp_norm: Any
    gate_up: Any
    gate_up_bias: Any
    down: Any
    down_bias: Any
    windows: Any
    embeddings: Any
    final_norm: Any
    head: Any
    head_bias: Any


class Inputs(NamedTuple):
    tokens: Any
    positions: Any
    table_starts: Any
    slots: Any
    table: Any
    cos: Any
    sin: Any
    all_rows: Any
    all_runs: Any
    used_rows: Any  # the last layer's output is computed for these alone
    used_runs: Any
    state_rows: Any
    states_in_used: Any
    logits_in_used: Any
    state_places: Any  # for each layer, and then BEFORE_NORM: its place in `states`, or -1


class Memory(NamedTuple):
    store: Any
    residual: Any
    used_residual: Any
    qkv: Any
    narrow: Any  # the left side of each product, in the model's precision
    gated: Any
    thread_floats: Any
    thread_narrow: Any
    states: Any
    logits: Any


@entry_point
def lean_step(threads: int, board: Any, heads: Heads, epsilon: float, w: Weights, step: Inputs, memory: Memory) -> None:
    for thread in prange(threads):
        _work(join(board, thread, threads), thread, heads, epsilon, w, step, memory)


@kernel
def _work(member: Any, thread: int, heads: Heads, epsilon: float, w: Weights, step: Inputs, memory: Memory) -> None:
    depth, width = w.attention_norm.shape
    qkv_width = w.qkv_bias.shape[1]
    residual, qkv = pointer(memory.residual), pointer(memory.qkv)
    narrow, gated = pointer(memory.narrow), pointer(memory.gated)
    room = pointer(memory.thread_floats[thread]), pointer(memory.thread_narrow[thread])
    rows, runs = step.all_rows, step.all_runs

    for row in claim_rows(member, len(rows)):
        copy_row(row_of(residual, width, row), TILE, pointer(w.embeddings[step.tokens[row]]), LANES, width)

    for layer in range(depth):
        _copy_states(member, memory.states, step.state_places[layer], residual, step.state_rows)
        layer_store = pointer(memory.store[layer])
        normalise(member, narrow, residual, pointer(w.attention_norm[layer]), len(rows), width, epsilon)
        product(member, (qkv, gated), SET, narrow, w.qkv[layer], w.qkv_bias[layer], len(rows), room[0])
        for row in claim_rows(member, len(rows)):
            qkv_row = row_of(qkv, qkv_width, row)
            _rotate(qkv_row, heads, w.head_norms[layer], epsilon, pointer(step.cos[row]), pointer(step.sin[row]))
            store_kv(layer_store, heads, qkv_row, step.slots, row)

        if layer == depth - 1:
            rows, runs, source, residual = step.used_rows, step.used_runs, residual, pointer(memory.used_residual)
            for row in claim_rows(member, len(rows)):
                copy_row(row_of(residual, width, row), TILE, row_of(source, width, rows[row]), TILE, width)

        plan = rows, runs, pointer(step.positions), pointer(step.table_starts), pointer(step.table)
        attend(member, narrow, qkv, layer_store, heads, w.windows[layer], plan, room)
        outputs = residual, gated
        product(member, outputs, ADD, narrow, w.output[layer], w.output_bias[layer], len(rows), room[0])
        normalise(member, narrow, residual, pointer(w.mlp_norm[layer]), len(rows), width, epsilon)
        product(member, outputs, GATE, narrow, w.gate_up[layer], w.gate_up_bias[layer], len(rows), room[0])
        product(member, outputs, ADD, gated, w.down[layer], w.down_bias[layer], len(rows), room[0])

    _copy_states(member, memory.states, step.state_places[depth + 1], residual, step.states_in_used)
    final_norm, scored = pointer(w.final_norm), len(step.logits_in_used)
    for row in claim_rows(member, len(rows)):
        normalise_row(row_of(qkv, width, row), TILE, row_of(residual, width, row), final_norm, width, epsilon)
    _copy_states(member, memory.states, step.state_places[depth], qkv, step.states_in_used)
    for row in claim_rows(member, scored):
        copy_row(row_of(narrow, width, row), TILE, row_of(qkv, width, step.logits_in_used[row]), TILE, width)
    product(member, (pointer(memory.logits), gated), PLAIN, narrow, w.head, w.head_bias, scored, room[0])


@kernel
def _copy_states(member: Any, states: Any, place: int, source: Any, rows: Any) -> None:
    if place < 0:
        return
    width = states.shape[2]
    for row in claim_rows(member, len(rows)):
        copy_row(pointer(states[place, row]), LANES, row_of(source, width, rows[row]), TILE, width)


@kernel
def _rotate(qkv_row: Any, heads: Heads, norms: Any, epsilon: float, cos: Any, sin: Any) -> None:
    """The norm of each query and key head, if the model has one, and then the rotary embedding, in place."""
    half = heads.width // (2 * LANES)
    for head in range(heads.queries + heads.keys):
        start = at(qkv_row, head * 2 * half * TILE)
        if len(norms):
            weight = at(pointer(norms), 0 if head < heads.queries else heads.width)
            normalise_row(start, TILE, start, weight, heads.width, epsilon)
        for segment in range(half):
            low, high = at(start, segment * TILE), at(start, (half + segment) * TILE)
            x, y, c, s = load(low), load(high), load(at(cos, segment * LANES)), load(at(sin, segment * LANES))
            store(low, x * c - y * s)
            store(high, y * c + x * s)
