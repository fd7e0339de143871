"""`Kernels.convolve` and `Kernels.recur`, on the state pool in place.

A head's memory lies as [value width / PANEL][key width][PANEL]. Its columns do not interact, so one panel stays in the
nearest cache while all of a chunk's tokens pass, and the plain recurrence serves for prefill too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Indices, PackedBatch
from .compiler import kernel
from .simd import LANES, Lanes, Pointer, at, exp, fma, load, pointer, splat, store, total
from .team import Member, claim, entry_point, team_size
from .tiles import PANEL, Elements, Floats, elements


class Chunks(NamedTuple):
    first_rows: Indices
    counts: Indices
    slots: Indices


class Convolution(NamedTuple):
    chunks: Chunks
    windows: Floats  # [slots, taps - 1, channels], the oldest input first
    inputs: Elements  # [tokens, channels]
    weight: Floats  # [taps, channels]
    bias: Floats
    silu: bool
    out: Elements


class Recurrence(NamedTuple):
    chunks: Chunks
    memories: Floats  # [slots, heads, key width, value width], ordered as above
    query: Floats  # [tokens, key heads, key width]
    key: Floats
    value: Floats  # [tokens, heads, value width]
    decay: Floats  # [tokens, heads]
    beta: Floats
    out: Floats
    corrects: bool  # the delta rule


def convolve(
    states: Tensor, batch: PackedBatch, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    out = inputs.new_empty(inputs.shape)
    taps, offsets = elements(weight.T.float()), elements(torch.zeros(len(weight)) if bias is None else bias.float())
    chunks = Chunks(batch.first_rows, batch.counts, batch.state_slots)
    _convolve(team_size(), Convolution(chunks, states.numpy(), elements(inputs), taps, offsets, silu, elements(out)))
    return out


def recur(
    states: Tensor,
    batch: PackedBatch,
    value: Tensor,
    query: Tensor,
    key: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    out = value.new_empty(value.shape)
    tensors = query, key, value, log_decay.exp(), log_decay if beta is None else beta, out
    chunks = Chunks(batch.first_rows, batch.counts, batch.state_slots)
    _recur(team_size(), Recurrence._make([chunks, states.numpy(), *map(elements, tensors), beta is not None]))
    return out


@entry_point
def _convolve(member: Member, work: Convolution) -> None:
    convolve_chunks(member, work)


@entry_point
def _recur(member: Member, work: Recurrence) -> None:
    recur_chunks(member, work)


@kernel
def convolve_chunks(member: Member, work: Convolution) -> None:
    chunks, threads = work.chunks, member.threads
    _, held, channels = work.windows.shape
    segments = channels // LANES
    for part in claim(member, len(chunks.counts) * threads):
        chunk, run = part // threads, part % threads
        first, count = chunks.first_rows[chunk], chunks.counts[chunk]
        window, inputs = pointer(work.windows[chunks.slots[chunk]]), pointer(work.inputs[first])
        start, end = segments * run // threads * LANES, segments * (run + 1) // threads * LANES
        for token in range(count):
            for channel in range(start, end, LANES):
                value = load(at(pointer(work.bias), channel))
                for tap in range(held + 1):
                    earlier = _input(window, inputs, held, token + tap, channels, channel)
                    value = fma(earlier, load(at(pointer(work.weight), tap * channels + channel)), value)
                if work.silu:
                    value = value / (splat(1) + exp(splat(0) - value))
                store(at(pointer(work.out), (first + token) * channels + channel), value)
        for place in range(held):
            for channel in range(start, end, LANES):
                store(
                    at(window, place * channels + channel),
                    _input(window, inputs, held, count + place, channels, channel),
                )


@kernel
def _input(window: Pointer, inputs: Pointer, held: int, place: int, channels: int, channel: int) -> Lanes:
    """Of the window and the chunk, laid end to end."""
    if place < held:
        return load(at(window, place * channels + channel))
    return load(at(inputs, (place - held) * channels + channel))


@kernel
def recur_chunks(member: Member, work: Recurrence) -> None:
    chunks = work.chunks
    _, heads, key_width, value_width = work.memories.shape
    for part in claim(member, len(chunks.counts) * heads):
        chunk, head = part // heads, part % heads
        for column in range(0, value_width, PANEL):
            panel = at(pointer(work.memories[chunks.slots[chunk], head]), column * key_width)
            for row in range(chunks.first_rows[chunk], chunks.first_rows[chunk] + chunks.counts[chunk]):
                _advance(panel, work, row, head, column)


@kernel
def _advance(panel: Pointer, work: Recurrence, row: int, head: int, column: int) -> None:
    """One token on one panel. The query reads the old memory beside the key, and is then corrected for the write."""
    heads, key_width = work.memories.shape[1], work.memories.shape[2]
    shared = head * work.key.shape[1] // heads
    query, key = pointer(work.query[row, shared]), pointer(work.key[row, shared])
    recalled_low = recalled_high = read_low = read_high = overlap = splat(0)
    for index in range(key_width):
        low, high = load(at(panel, index * PANEL)), load(at(panel, index * PANEL + LANES))
        k, q = splat(key[index]), splat(query[index])
        recalled_low, recalled_high = fma(low, k, recalled_low), fma(high, k, recalled_high)
        read_low, read_high = fma(low, q, read_low), fma(high, q, read_high)
    for index in range(0, key_width, LANES):
        overlap = fma(load(at(query, index)), load(at(key, index)), overlap)

    decay, value = splat(work.decay[row, head]), at(pointer(work.value[row, head]), column)
    new_low, new_high = load(value), load(at(value, LANES))
    if work.corrects:
        beta = splat(work.beta[row, head])
        new_low, new_high = beta * (new_low - decay * recalled_low), beta * (new_high - decay * recalled_high)
    out, overlap = at(pointer(work.out[row, head]), column), total(overlap)
    store(out, fma(overlap, new_low, decay * read_low))
    store(at(out, LANES), fma(overlap, new_high, decay * read_high))
    for index in range(key_width):
        place, k = at(panel, index * PANEL), splat(key[index])
        store(place, fma(k, new_low, decay * load(place)))
        store(at(place, LANES), fma(k, new_high, decay * load(at(place, LANES))))
