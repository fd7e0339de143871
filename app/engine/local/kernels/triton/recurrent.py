"""The recurrent operations of `Kernels`. A program takes a slice of one chunk's state through all its tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..batch import PackedBatch
from .launch import launch, padded

_CHUNKS = ["first_rows", "counts", "slots"]  # not specialized, or each alignment of them would be compiled
_CHANNELS, _TOKENS = 128, 16
_STATE_CELLS = 4096  # that one program keeps in registers


def convolve(
    states: Tensor, batch: PackedBatch, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    (channels, taps), output = weight.shape, inputs.new_empty(inputs.shape)
    launch(
        _convolve,
        (len(batch.counts), triton.cdiv(channels, _CHANNELS)),
        *(states, output, inputs.contiguous(), weight.contiguous(), bias, *_chunks(batch, inputs.device)),
        CHANNELS=channels,
        WINDOW=taps - 1,
        SILU=silu,
        TOKENS=1 if len(inputs) == len(batch.counts) else _TOKENS,
        WINDOW_LANES=triton.next_power_of_2(taps),
        LANES=_CHANNELS,
    )
    return output


def recur(
    states: Tensor,
    batch: PackedBatch,
    value: Tensor,
    query: Tensor,
    key: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    (_, heads, key_width, value_width), output = states.shape, value.new_empty(value.shape)
    value_lanes = min(padded(value_width), max(1, _STATE_CELLS // padded(key_width)))
    inputs = (each if each is None else each.contiguous() for each in (value, query, key, log_decay, beta))
    launch(
        _recur,
        (len(batch.counts), heads, triton.cdiv(value_width, value_lanes)),
        states,
        *(output, *inputs, *_chunks(batch, value.device)),
        HEADS=heads,
        KEY_HEADS=key.shape[1],
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        KEY_LANES=padded(key_width),
        VALUE_LANES=value_lanes,
    )
    return output


def scan(
    states: Tensor, batch: PackedBatch, value: Tensor, query: Tensor, key: Tensor, steps: Tensor, rates: Tensor
) -> Tensor:
    (channels, key_width), output = rates.shape, value.new_empty(value.shape)
    inputs = (each.contiguous() for each in (value, query, key, steps, rates))
    launch(
        _scan,
        (len(batch.counts), triton.cdiv(channels, _CHANNELS)),
        *(states, output, *inputs, *_chunks(batch, value.device)),
        CHANNELS=channels,
        KEY_WIDTH=key_width,
        LANES=_CHANNELS,
        KEY_LANES=padded(key_width),
    )
    return output


def _chunks(batch: PackedBatch, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    indices = batch.on(device)
    return indices.first_rows, indices.counts, indices.state_slots


@triton.jit
def _input_at(inputs, window, at, wanted, CHANNELS: tl.constexpr):
    """Before the chunk, where `at` is negative, it is in the state, whose end is `window`."""
    new = tl.load(inputs + at * CHANNELS, wanted & (at >= 0), 0.0).to(tl.float32)
    return new + tl.load(window + at * CHANNELS, wanted & (at < 0), 0.0)


@triton.jit(do_not_specialize=_CHUNKS)
def _convolve(
    states,
    output,
    inputs,
    weight,
    bias,
    first_rows,
    counts,
    slots,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    WINDOW_LANES: tl.constexpr,
    LANES: tl.constexpr,
):
    chunk, channels = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    count, real = tl.load(counts + chunk), channels < CHANNELS
    first = tl.load(first_rows + chunk) * CHANNELS + channels
    window = states + (tl.load(slots + chunk) + 1) * WINDOW * CHANNELS + channels
    for begin in range(0, count, TOKENS):
        at = begin + tl.arange(0, TOKENS)[:, None]
        wanted = real & (at < count)
        total = tl.full([TOKENS, LANES], 0.0, tl.float32)
        for tap in tl.static_range(WINDOW + 1):
            factor = tl.load(weight + channels * (WINDOW + 1) + tap, real, 0.0).to(tl.float32)
            total += factor * _input_at(inputs + first, window, at + tap - WINDOW, wanted, CHANNELS)
        if bias is not None:
            total += tl.load(bias + channels, real, 0.0).to(tl.float32)
        if SILU:
            total /= 1 + tl.exp(-total)
        tl.store(output + first + at * CHANNELS, total.to(output.dtype.element_ty), wanted)

    back = tl.arange(0, WINDOW_LANES)[:, None] - WINDOW
    newest = _input_at(inputs + first, window, count + back, real & (back < 0), CHANNELS)
    tl.debug_barrier()  # other threads may still be reading the old window
    tl.store(window + back * CHANNELS, newest, real & (back < 0))


@triton.jit(do_not_specialize=_CHUNKS)
def _recur(
    states,
    output,
    value,
    query,
    key,
    log_decay,
    beta,
    first_rows,
    counts,
    slots,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
):
    chunk, head = tl.program_id(0), tl.program_id(1)
    down, across = tl.arange(0, KEY_LANES), tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES)
    in_key, in_value = down < KEY_WIDTH, across < VALUE_WIDTH
    lines = (tl.load(slots + chunk) * HEADS + head) * KEY_WIDTH + down
    cells, real = states + lines[:, None] * VALUE_WIDTH + across[None, :], in_key[:, None] & in_value[None, :]
    memory = tl.load(cells, real, 0.0)
    first = tl.load(first_rows + chunk)
    for row in range(first, first + tl.load(counts + chunk)):
        place, key_cells = row * HEADS + head, (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_WIDTH + down
        address = tl.load(key + key_cells, in_key, 0.0).to(tl.float32)[:, None]
        written = tl.load(value + place * VALUE_WIDTH + across, in_value, 0.0).to(tl.float32)
        memory *= tl.exp(tl.load(log_decay + place).to(tl.float32))
        if beta is not None:
            written = tl.load(beta + place).to(tl.float32) * (written - tl.sum(address * memory, 0))
        memory += address * written[None, :]
        read = tl.sum(tl.load(query + key_cells, in_key, 0.0).to(tl.float32)[:, None] * memory, 0)
        tl.store(output + place * VALUE_WIDTH + across, read.to(output.dtype.element_ty), in_value)
    tl.store(cells, memory, real)


@triton.jit(do_not_specialize=_CHUNKS)
def _scan(
    states,
    output,
    value,
    query,
    key,
    steps,
    rates,
    first_rows,
    counts,
    slots,
    CHANNELS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    KEY_LANES: tl.constexpr,
):
    chunk = tl.program_id(0)
    channels, across = tl.program_id(1) * LANES + tl.arange(0, LANES), tl.arange(0, KEY_LANES)[None, :]
    in_value, in_key = channels < CHANNELS, across < KEY_WIDTH
    within, real = channels[:, None] * KEY_WIDTH + across, in_value[:, None] & in_key
    cells = states + tl.load(slots + chunk) * CHANNELS * KEY_WIDTH + within
    memory, rate = tl.load(cells, real, 0.0), tl.load(rates + within, real, 0.0).to(tl.float32)
    first = tl.load(first_rows + chunk)
    for row in range(first, first + tl.load(counts + chunk)):
        places, key_cells = row * CHANNELS + channels, row * KEY_WIDTH + across
        memory *= tl.exp(tl.load(steps + places, in_value, 0.0).to(tl.float32)[:, None] * rate)
        written = tl.load(value + places, in_value, 0.0).to(tl.float32)
        memory += written[:, None] * tl.load(key + key_cells, in_key, 0.0).to(tl.float32)
        read = tl.sum(memory * tl.load(query + key_cells, in_key, 0.0).to(tl.float32), 1)
        tl.store(output + places, read.to(output.dtype.element_ty), in_value)
    tl.store(cells, memory, real)
