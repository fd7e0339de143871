"""What Qwen3.5 adds to the lean step: delta-net layers, and a gate on attention's output.

For any other model `hybrid` is None, and numba then compiles none of this.
"""

import math
from typing import NamedTuple

from ..batch import Indices
from .compiler import kernel
from .finish import ADD, PLAIN, SET, Target
from .packing import Matrices
from .products import Scratch, product
from .recurrent import Chunks, Convolution, Recurrence, convolve_chunks, recur_chunks
from .simd import LANES, Lanes, Pointer, at, exp, fma, load, pointer, splat, sqrt, store, total
from .team import Member, claim_rows
from .tiles import TILE, Floats, row_of

_UNIT_EPSILON = 1e-6  # transformers' own, whatever the config says


class Weights(NamedTuple):
    attention_gate: Matrices  # one for each layer with attention
    # One for each delta-net layer.
    qkv: Matrices
    gates: Matrices  # the output's gate, then each head's beta, and then its time step
    taps: Floats  # [layers, taps, channels]
    tap_biases: Floats
    decay_rates: Floats  # [layers, heads]
    step_biases: Floats
    norm: Floats
    output: Matrices


class Memory(NamedTuple):
    # [layers, slots], and then as in recurrent.py.
    windows: Floats
    memories: Floats
    attention_gate: Floats  # tiled
    # A row for each token.
    qkv: Floats
    gates: Floats
    convolved: Floats
    query: Floats  # these three are views of `convolved`, as [tokens, heads, width]
    key: Floats
    value: Floats
    decay: Floats
    beta: Floats
    out: Floats


class Hybrid(NamedTuple):
    weights: Weights
    chunks: Chunks
    memory: Memory


@kernel
def add_delta_net(
    member: Member,
    hybrid: Hybrid | None,
    layer: int,
    residual: Pointer,
    narrow: Pointer,
    rows: int,
    epsilon: float,
    room: Scratch,
) -> None:
    """`narrow` holds the normalised residual stream, and is overwritten."""
    if hybrid is None:
        return
    weights, chunks, own = hybrid
    product(member, Target(PLAIN, pointer(own.qkv), narrow), narrow, rows, weights.qkv, layer, room)
    product(member, Target(PLAIN, pointer(own.gates), narrow), narrow, rows, weights.gates, layer, room)
    taps, biases = weights.taps[layer], weights.tap_biases[layer]
    convolve_chunks(member, Convolution(chunks, own.windows[layer], own.qkv, taps, biases, True, own.convolved))
    for row in claim_rows(member, rows):
        _prepare(own, row, weights, layer)
    memories = own.memories[layer]
    recur_chunks(
        member, Recurrence(chunks, memories, own.query, own.key, own.value, own.decay, own.beta, own.out, True)
    )
    for row in claim_rows(member, rows):
        _normalise_and_gate(narrow, own, row, pointer(weights.norm[layer]), epsilon)
    product(member, Target(ADD, residual, narrow), narrow, rows, weights.output, layer, room)


@kernel
def project_gate(member: Member, hybrid: Hybrid | None, layer: int, narrow: Pointer, rows: int, room: Scratch) -> None:
    if hybrid is not None:
        target = Target(SET, pointer(hybrid.memory.attention_gate), narrow)
        product(member, target, narrow, rows, hybrid.weights.attention_gate, layer, room)


@kernel
def apply_gate(member: Member, hybrid: Hybrid | None, attended: Pointer, tokens: Indices) -> None:
    """`attended` has a row for each of `tokens`."""
    if hybrid is None:
        return
    width, gates = hybrid.weights.attention_gate.biases.shape[1], pointer(hybrid.memory.attention_gate)
    for row in claim_rows(member, len(tokens)):
        values, gate = row_of(attended, width, row), row_of(gates, width, tokens[row])
        for offset in range(0, width // LANES * TILE, TILE):
            store(at(values, offset), load(at(values, offset)) * _sigmoid(load(at(gate, offset))))


@kernel
def _prepare(own: Memory, row: int, weights: Weights, layer: int) -> None:
    """One token's arguments to the recurrence."""
    _, key_heads, key_width = own.key.shape
    _, heads, width = own.value.shape
    for head in range(key_heads):
        _set_length(pointer(own.query[row, head]), key_width, 1 / math.sqrt(key_width))
        _set_length(pointer(own.key[row, head]), key_width, 1.0)
    for head in range(heads):
        own.beta[row, head] = 1 / (1 + math.exp(-own.gates[row, heads * width + head]))
        step = own.gates[row, heads * (width + 1) + head] + weights.step_biases[layer, head]
        softplus = (step if step > 0 else 0.0) + math.log1p(math.exp(-abs(step)))
        own.decay[row, head] = math.exp(-weights.decay_rates[layer, head] * softplus)


@kernel
def _normalise_and_gate(narrow: Pointer, own: Memory, row: int, norm: Pointer, epsilon: float) -> None:
    _, heads, width = own.out.shape
    target, gates = row_of(narrow, heads * width, row), pointer(own.gates[row])
    for head in range(heads):
        source = pointer(own.out[row, head])
        scale = splat(1) / sqrt(_squares(source, width) / splat(width) + splat(epsilon))
        for column in range(0, width, LANES):
            gate = load(at(gates, head * width + column))
            value = load(at(source, column)) * scale * load(at(norm, column))
            store(at(target, (head * width + column) // LANES * TILE), value * gate * _sigmoid(gate))


@kernel
def _set_length(vector: Pointer, width: int, length: float) -> None:
    scale = splat(length) / sqrt(_squares(vector, width) + splat(_UNIT_EPSILON))
    for column in range(0, width, LANES):
        store(at(vector, column), load(at(vector, column)) * scale)


@kernel
def _squares(vector: Pointer, width: int) -> Lanes:
    sums = splat(0)
    for column in range(0, width, LANES):
        sums = fma(load(at(vector, column)), load(at(vector, column)), sums)
    return total(sums)


@kernel
def _sigmoid(value: Lanes) -> Lanes:
    return splat(1) / (splat(1) + exp(splat(0) - value))
