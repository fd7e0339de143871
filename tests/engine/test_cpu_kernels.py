"""Each compiled kernel against plain torch, over seeded shapes and thread counts. CASES=200 draws more shapes."""

import os
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lasttoken.engine.local.kernels.batch import PackedBatch
from lasttoken.engine.local.kernels.torch import TorchKernels
from lasttoken.engine.local.step import BLOCK_TOKENS, Step, blocks_for
from lasttoken.model.hardware import cpu_has
from lasttoken.model.spec import AttentionSpec
from tests.support.stock import rounded_to_int8

if not cpu_has("avx2"):
    pytest.skip("the compiled kernels need AVX2", allow_module_level=True)

from lasttoken.engine.local.kernels.cpu import layers, matrix_unit, recurrent, store
from lasttoken.engine.local.kernels.cpu.attention_plan import plan_attention
from lasttoken.engine.local.kernels.cpu.layers import PackedMatrices
from lasttoken.engine.local.kernels.cpu.tiles import ROWS, WIDE

CASES = int(os.environ.get("CASES", 12))
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def slow(*values):
    """For what no other quick test compiles."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture
def use_threads(monkeypatch):
    def use(threads):
        for module in (layers, recurrent, store):
            monkeypatch.setattr(module, "team_size", lambda: threads)

    torch.manual_seed(0)
    return use


def batch_of(chunks):
    """Each chunk is (start, end, blocks), and has its number as its slot."""
    unused = {"state_positions": (), "logit_positions": ()}
    made = [
        SimpleNamespace(start=start, end=end, tokens=range(start, end), blocks=blocks, slot=slot, **unused)
        for slot, (start, end, blocks) in enumerate(chunks)
    ]
    return PackedBatch.of(Step(made))


@pytest.mark.parametrize(
    "kind", ["float32-bfloat16", "float32-int8", "bfloat16-bfloat16", "bfloat16-int8", *slow("float32-float32")]
)
def test_products(kind, use_threads):
    """Named by the precision of the arithmetic, and that of the weights."""
    arithmetic, stored = kind.split("-")
    for seed in range(CASES):
        draw = random.Random(seed)
        outputs, width = draw.randint(1, 200), draw.randint(1, 9) * (32 if stored == "int8" else 16)
        counts = [seed % (ROWS + 1), draw.choice([0, 1, 2 * ROWS + 1]), draw.randint(1, 250)]
        weights = torch.randn(3, outputs, width).to(DTYPES.get(stored, torch.float32)).float() / 16
        biases, inputs = torch.randn(3, outputs), torch.randn(sum(counts), width).to(DTYPES[arithmetic])
        sources, ends = np.arange(len(inputs)), np.cumsum(counts)

        use_threads(draw.randint(2, 5))
        found = PackedMatrices(list(weights), biases, stored == "int8")(inputs, sources, ends)
        for rows, own, weight, bias in zip(found.split(counts), inputs.split(counts), weights, biases, strict=True):
            weight = rounded_to_int8(weight) if stored == "int8" else weight
            # The matrix unit multiplies bfloat16 alone, so int8 weights are widened to that.
            expected = own.float() @ (weight.to(own.dtype).float() if matrix_unit.IN_USE else weight).T + bias
            bounds = {"atol": 3e-4 if stored == "int8" else 1e-5, "rtol": 2**-8 * (arithmetic == "bfloat16")}
            torch.testing.assert_close(rows.float(), expected, **bounds)

        use_threads(1)
        alone = PackedMatrices([weights[2]], biases[2:], stored == "int8").linear(inputs[-1:])
        assert torch.equal(alone, found[-1:])


def test_int8_products_of_extreme_rows():
    weight = torch.ones(3, 4096)  # every product as large as it can be
    weight[1, :32], weight[2] = 0, -1
    inputs = torch.tensor([1e20, 1e-20, 0, 1, 1])[:, None].repeat(1, 4096)
    inputs[3, 7], inputs[4, 4000] = torch.nan, torch.inf
    found = PackedMatrices([weight], None, int8=True).linear(inputs)
    expected = inputs[:3].double() @ rounded_to_int8(weight).double().T
    torch.testing.assert_close(found[:3].double(), expected, atol=0, rtol=1e-5)
    assert not found[3:].isfinite().any()


def family_of_texts(draw):
    """Each may open with whole blocks of an earlier one. Returns their (length, blocks), and a bound for the blocks."""
    free, texts = iter(draw.sample(range(200), 200)), []
    for _ in range(draw.randint(1, 12)):
        length, blocks = draw.choice(texts) if texts and draw.random() < 0.8 else (0, [])
        shared = blocks[: draw.choice([length // BLOCK_TOKENS, draw.randint(0, length // BLOCK_TOKENS)])]
        length = len(shared) * BLOCK_TOKENS + draw.choice([1, 16, 17, draw.randint(1, 70)])
        texts.append((length, shared + [next(free) for _ in range(blocks_for(length) - len(shared))]))
    return texts, 200


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention(dtype, use_threads):
    for seed in range(CASES):
        draw = random.Random(seed)
        heads, sharing, width = draw.randint(1, 3), draw.choice([1, 2, 3, 3, 7, 14]), draw.choice([32, 64, 96])
        window = draw.choice([1, 5, 33, 50]) if seed % 3 == 2 else None
        spec = AttentionSpec(
            torch.device("cpu"), DTYPES[dtype], heads * sharing, heads, width, width, 0.2, window=window
        )
        texts, blocks = family_of_texts(draw)
        kept = store.CompiledStore(spec, blocks)
        kept.by_block[0].fill_(torch.nan)
        by_slot = [torch.randn(blocks * BLOCK_TOKENS, n, width).to(spec.dtype) for n in (heads * sharing, heads, heads)]

        def attend(chunks, threads, kept=kept, by_slot=by_slot, spec=spec):
            use_threads(threads)
            batch = batch_of(chunks)
            return kept.attend(*(each[batch.slots] for each in by_slot), batch, spec).split(batch.counts.tolist())

        whole = [attend([(0, length, table)], 1)[0] for length, table in texts]
        for found, (length, table) in zip(whole, texts, strict=True):
            slots = batch_of([(0, length, table)]).slots
            query, key, value = (each[slots].float().transpose(0, 1) for each in by_slot)
            seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
            expected = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, seen, scale=0.2, enable_gqa=True
            )
            bound = 1e-5 if dtype == "float32" else 0.03
            torch.testing.assert_close(found.float(), expected.transpose(0, 1), atol=bound, rtol=0)

        # The last tokens of all together, as in decoding: no bit depends on the company or on the threads.
        counts = [min(draw.choice([1, 1, 1, 2, 5]), (length - 1) % BLOCK_TOKENS + 1) for length, _ in texts]
        tails = [(length - count, length, table) for (length, table), count in zip(texts, counts, strict=True)]
        for found, alone in zip(attend(tails, draw.randint(1, 5)), whole, strict=True):
            assert torch.equal(found, alone[-len(found) :])


def test_rows_go_through_their_common_prefix_together():
    prefixes = [list(range(40)), list(range(40, 80))]
    rows = [(645, 646, [*prefixes[row % 2], 100 + row]) for row in range(2 * ROWS)]
    plan = plan_attention(batch_of(rows), np.arange(len(rows)), sharing=3, threads=1)
    assert plan.runs["height"].tolist() == [ROWS] * 6
    assert plan.runs["shared_blocks"].tolist() == [40] * 6
    assert plan.head_by_head


@pytest.mark.parametrize("operation", ["convolve", "recur"])
def test_recurrence(operation, use_threads):
    """Over three steps, since each kind of kernel orders a state's values in its own way."""
    for seed in range(CASES):
        draw = random.Random(seed)
        use_threads(draw.randint(1, 5))
        channels, taps = 16 * draw.randint(1, 7), draw.randint(2, 5)
        (heads, key_heads), widths = draw.choice([(2, 2), (2, 1), (6, 2)]), draw.choice([(16, 32), (48, 96), (128, 64)])
        shape = (taps - 1, channels) if operation == "convolve" else (heads, *widths)
        ours, theirs = torch.zeros(2, 3, *shape)
        for _ in range(3):
            batch = batch_of([(0, draw.choice([1, 1, 2, 11]), [0]) for _ in range(3)])
            tokens = len(batch.tokens)
            if operation == "convolve":
                bias = torch.randn(channels) if seed % 2 else None
                inputs = torch.randn(tokens, channels), torch.randn(channels, taps), bias, seed % 3 > 0
            else:
                query, key = torch.nn.functional.normalize(torch.randn(2, tokens, key_heads, widths[0]), dim=-1)
                gates = -torch.rand(tokens, heads), torch.rand(tokens, heads) if seed % 2 else None
                inputs = torch.randn(tokens, heads, widths[1]), query, key, *gates
            expected = getattr(TorchKernels, operation)(theirs, batch, *inputs)
            torch.testing.assert_close(getattr(recurrent, operation)(ours, batch, *inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not WIDE, reason="the tests above have run with AVX2 alone")
def test_with_avx2_alone():
    """The inner loop takes other forms there, and a process compiles for one CPU only."""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    names = "products[float32-bfloat16]", "products[float32-int8]", "attention[float32]"
    command = [sys.executable, "-m", "pytest", "-q", *(f"{__file__}::test_{name}" for name in names)]
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
