"""Seeded shapes and inputs for the kernels. Everything here runs on a GPU if there is one."""

import random
from types import SimpleNamespace

import torch

from lasttoken.engine.local.kernels.batch import PackedBatch
from lasttoken.engine.local.step import BLOCK_TOKENS, Step, blocks_for
from lasttoken.model.spec import AttentionSpec

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SLOTS = 7


def normal(*shape, dtype=torch.float32):
    """Not contiguous, as much of what a model hands over."""
    return torch.randn(*shape[:-1], shape[-1] + 1, dtype=dtype, device=DEVICE)[..., 1:]


def batch_of(spans, draw):
    """Chunks, as (start, count), in scattered blocks and slots. Returns the batch, and how many blocks it takes."""
    blocks = list(range(sum(blocks_for(start + count) for start, count in spans) + 1))
    draw.shuffle(blocks)
    free, chunks = iter(blocks), []
    for (start, count), slot in zip(spans, draw.sample(range(SLOTS), len(spans)), strict=True):
        own = [next(free) for _ in range(blocks_for(start + count))]
        wanted = {"state_positions": (), "logit_positions": (), "tokens": range(count)}
        chunks.append(SimpleNamespace(start=start, end=start + count, blocks=own, slot=slot, **wanted))
    return PackedBatch.of(Step(chunks)), len(blocks)


def attention_case(seed):
    """The seed's remainders go through every option, and the sizes are drawn."""
    draw = random.Random(seed)
    heads, group = draw.choice([(1, 1), (2, 1), (2, 2), (1, 7), (3, 3)])
    key_width, value_width = draw.choice([(8, 8), (32, 32), (64, 64), (80, 80), (128, 128), (48, 32), (256, 256)])
    if latent := seed % 5 == 4:
        (heads, group), (key_width, value_width) = draw.choice([(1, 4), (1, 20)]), draw.choice([(48, 32), (48, 40)])
    spec = AttentionSpec(
        *(DEVICE, torch.float32, heads * group, heads, key_width, value_width, draw.uniform(1, 3) / key_width**0.5),
        **[{}, {"window": draw.choice([1, 5, 33, 150])}, {"chunk": draw.choice([7, 16, 200])}][seed % 3],
        softcap=draw.choice([0.5, 50]) if seed % 4 >= 2 else None,
        sinks=torch.tensor([draw.gauss(2, 3) for _ in range(heads * group)], device=DEVICE) if seed % 2 else None,
        latent=latent,
        shares=0 if seed % 7 == 3 else None,
    )
    decoding = [(draw.choice([0, 15, 16]), 1), (draw.choice([127, 128, 190, 270]), 1)]
    spans = [*decoding, (draw.choice([0, 21, 60]), draw.randint(2, 2 + 70 // group))]
    draw.shuffle(spans)
    return spec, *batch_of(spans, draw)


def filled_store(kind, spec, batch, blocks):
    """It holds each chunk's earlier tokens, and NaN wherever nothing is written yet."""
    torch.manual_seed(0)
    store, earlier = kind(spec, blocks), []
    for row, count in zip(batch.first_rows, batch.counts, strict=True):
        table, end = batch.table[batch.table_starts[row] :], batch.positions[row] + count * (spec.shares is not None)
        earlier += [table[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in range(end)]
    for tensor in [store.keys] if spec.latent else [store.keys, store.values]:
        tensor.fill_(torch.nan)[earlier] = normal(len(earlier), *tensor.shape[1:], dtype=spec.dtype)
    return store


def attention_inputs(spec, batch):
    torch.manual_seed(1)
    shapes = (spec.query_heads, spec.key_width), (spec.heads, spec.key_width), (spec.heads, spec.value_width)
    return [normal(len(batch.tokens), *shape, dtype=spec.dtype) for shape in shapes]


def attended(kind, spec, batch, blocks):
    return filled_store(kind, spec, batch, blocks).attend(*attention_inputs(spec, batch), batch, spec)


def recurrent_batch(draw, decoding, longest):
    counts = [1, 1] if decoding else draw.sample([1, 2, draw.randint(3, longest)], 3)
    return batch_of([(0, count) for count in counts], draw)[0]


def convolve_inputs(tokens, channels, taps, biased, silu, dtype=torch.float32):
    inputs, weight, bias = (normal(*shape, dtype=dtype) for shape in ((tokens, channels), (channels, taps), [channels]))
    return normal(SLOTS, taps - 1, channels).contiguous(), inputs, weight, bias.clone() if biased else None, silu


def recur_inputs(tokens, heads, key_heads, key_width, value_width, delta, dtype=torch.float32):
    query, key = (torch.nn.functional.normalize(normal(tokens, key_heads, key_width), dim=-1) for _ in range(2))
    gates = -normal(tokens, heads).abs() / 3, normal(tokens, heads).sigmoid() if delta else None
    states = normal(SLOTS, heads, key_width, value_width).contiguous()
    return states, normal(tokens, heads, value_width, dtype=dtype), query, key, *gates


def scan_inputs(tokens, channels, key_width):
    states, value = normal(SLOTS, channels, key_width).contiguous(), normal(tokens, channels)
    gates = normal(tokens, channels).abs(), -normal(channels, key_width).abs()
    return states, value, normal(tokens, key_width), normal(tokens, key_width), *gates
