"""A whole step of a Llama-like model, or of Qwen3.5, in one compiled call. The residual stream stays in float32."""

from typing import NamedTuple

from ..batch import Indices
from . import attention, products
from .attention import Heads, Layer, attend, store_kv
from .attention_plan import Plan
from .compiler import kernel
from .finish import ADD, PLAIN, SET, Target
from .hybrid import Hybrid, add_delta_net, apply_gate, project_gate
from .packing import Matrices
from .products import product
from .rows import copy_row, normalise, normalise_row
from .simd import LANES, Pointer, at, load, pointer, store
from .team import Member, claim_rows, entry_point
from .tiles import TILE, Elements, Floats, row_of


class Model(NamedTuple):
    heads: Heads
    epsilon: float
    gate: int  # SILU_GATE or GELU_GATE
    embeddings: Elements
    # One for each layer with attention. A norm that the model lacks is empty.
    qkv: Matrices
    head_norms: Floats  # the queries', then the keys'
    rotations: Indices  # which of the step's cosines and sines, or -1 for none
    windows: Indices
    output: Matrices
    output_norm: Floats
    # One for each layer.
    attends: Indices  # 0 for a delta net, which the last layer is not
    input_norm: Floats
    mlp_norm: Floats
    gate_up: Matrices
    down: Matrices
    down_norm: Floats
    # After the last layer.
    final_norm: Floats
    head: Matrices


class Inputs(NamedTuple):
    # One for each token.
    tokens: Indices
    slots: Indices
    cos: Floats  # [kinds of rotation, tokens, rotated width]
    sin: Floats
    every: Plan
    used: Plan  # the last layer's output is computed for its rows alone
    state_rows: Indices
    states_in_used: Indices
    logits_in_used: Indices
    state_places: Indices  # for each layer, and then BEFORE_NORM: its place in `states`, or -1


class Memory(NamedTuple):
    store: Elements  # [layers with attention, blocks, one block]
    # Tiled.
    residual: Floats
    used_residual: Floats
    qkv: Floats
    narrow: Elements  # the left side of each product, in the model's precision
    gated: Elements
    for_products: products.Scratch
    for_attention: attention.Scratch
    # The results.
    states: Floats  # [layers asked for, state rows, width]
    logits: Floats  # [logit rows, padded vocabulary]


class Work(NamedTuple):
    model: Model
    inputs: Inputs
    memory: Memory
    hybrid: Hybrid | None


@entry_point
def lean_step(member: Member, work: Work) -> None:
    model, step, memory, hybrid = work
    depth, width = len(model.input_norm), len(model.final_norm)
    heads, epsilon = model.heads, model.epsilon
    residual, qkv = pointer(memory.residual), pointer(memory.qkv)
    narrow, gated, room = pointer(memory.narrow), pointer(memory.gated), memory.for_products
    plan, rows, attended = step.every, len(step.tokens), 0

    for row in claim_rows(member, rows):
        copy_row(row_of(residual, width, row), TILE, pointer(model.embeddings[step.tokens[row]]), LANES, width)

    for layer in range(depth):
        _copy_states(member, memory.states, step.state_places[layer], residual, step.state_rows)
        normalise(member, narrow, residual, pointer(model.input_norm[layer]), rows, width, epsilon)
        if model.attends[layer]:
            _project_qkv(member, model, step, memory, attended)
            project_gate(member, hybrid, attended, narrow, rows, room)
            if layer == depth - 1:
                plan, rows, source, residual = step.used, len(step.used.rows), residual, pointer(memory.used_residual)
                for row in claim_rows(member, rows):
                    copy_row(row_of(residual, width, row), TILE, row_of(source, width, plan.rows[row]), TILE, width)
            reading = Layer(narrow, qkv, pointer(memory.store[attended]), heads, model.windows[attended])
            attend(member, reading, plan, memory.for_attention)
            apply_gate(member, hybrid, narrow, plan.rows)
            _add_product(member, residual, narrow, rows, model.output, model.output_norm, attended, epsilon, memory)
            attended += 1
        else:
            add_delta_net(member, hybrid, layer - attended, residual, narrow, rows, epsilon, room)

        normalise(member, narrow, residual, pointer(model.mlp_norm[layer]), rows, width, epsilon)
        product(member, Target(model.gate, residual, gated), narrow, rows, model.gate_up, layer, room)
        _add_product(member, residual, gated, rows, model.down, model.down_norm, layer, epsilon, memory)

    _copy_states(member, memory.states, step.state_places[depth + 1], residual, step.states_in_used)
    normalise(member, qkv, residual, pointer(model.final_norm), rows, width, epsilon)
    _copy_states(member, memory.states, step.state_places[depth], qkv, step.states_in_used)
    scored = len(step.logits_in_used)
    for row in claim_rows(member, scored):
        copy_row(row_of(narrow, width, row), TILE, row_of(qkv, width, step.logits_in_used[row]), TILE, width)
    product(member, Target(PLAIN, pointer(memory.logits), gated), narrow, scored, model.head, 0, room)


@kernel
def _project_qkv(member: Member, model: Model, step: Inputs, memory: Memory, layer: int) -> None:
    """Leaves the queries in `qkv`, and the keys and values in the store too."""
    qkv, rows, heads, kind = pointer(memory.qkv), len(step.tokens), model.heads, model.rotations[layer]
    target = Target(SET, qkv, pointer(memory.gated))
    product(member, target, pointer(memory.narrow), rows, model.qkv, layer, memory.for_products)
    for row in claim_rows(member, rows):
        qkv_row = row_of(qkv, model.qkv.biases.shape[1], row)
        if model.head_norms.shape[1]:
            _normalise_heads(qkv_row, heads, pointer(model.head_norms[layer]), model.epsilon)
        if kind >= 0:
            _rotate(qkv_row, heads, pointer(step.cos[kind, row]), pointer(step.sin[kind, row]), step.cos.shape[2])
        store_kv(pointer(memory.store[layer]), heads, qkv_row, step.slots, row)


@kernel
def _copy_states(member: Member, states: Floats, place: int, source: Pointer, rows: Indices) -> None:
    if place < 0:
        return
    width = states.shape[2]
    for row in claim_rows(member, len(rows)):
        copy_row(pointer(states[place, row]), LANES, row_of(source, width, rows[row]), TILE, width)


@kernel
def _add_product(
    member: Member,
    residual: Pointer,
    left: Pointer,
    rows: int,
    matrices: Matrices,
    norms: Floats,
    layer: int,
    epsilon: float,
    memory: Memory,
) -> None:
    """To the residual stream, through a norm if the model has one. `qkv` is free by now, and holds it meanwhile."""
    width, spare = norms.shape[1], pointer(memory.qkv)
    target = Target(SET if width else ADD, spare if width else residual, pointer(memory.gated))
    product(member, target, left, rows, matrices, layer, memory.for_products)
    for row in claim_rows(member, rows if width else 0):
        stream, added = row_of(residual, width, row), row_of(spare, width, row)
        normalise_row(added, TILE, added, pointer(norms[layer]), width, epsilon)
        for segment in range(width // LANES):
            store(at(stream, segment * TILE), load(at(stream, segment * TILE)) + load(at(added, segment * TILE)))


@kernel
def _normalise_heads(qkv_row: Pointer, heads: Heads, norms: Pointer, epsilon: float) -> None:
    for head in range(heads.queries + heads.keys):
        start = at(qkv_row, head * heads.width // LANES * TILE)
        normalise_row(start, TILE, start, at(norms, 0 if head < heads.queries else heads.width), heads.width, epsilon)


@kernel
def _rotate(qkv_row: Pointer, heads: Heads, cos: Pointer, sin: Pointer, width: int) -> None:
    """The first `width` values of each query and key head, in place."""
    half = width // (2 * LANES)
    for head in range(heads.queries + heads.keys):
        start = at(qkv_row, head * heads.width // LANES * TILE)
        for segment in range(half):
            low, high = at(start, segment * TILE), at(start, (half + segment) * TILE)
            x, y, c, s = load(low), load(high), load(at(cos, segment * LANES)), load(at(sin, segment * LANES))
            store(low, x * c - y * s)
            store(high, y * c + x * s)
