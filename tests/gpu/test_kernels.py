"""Each Triton kernel against the torch one, on a GPU or in Triton's interpreter. CASES=200 draws more shapes."""

import os
import random
from dataclasses import replace

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

pytest.importorskip("triton")

from lasttoken.engine.local.kernels.torch import TorchKernels
from lasttoken.engine.local.kernels.torch.attention import TorchStore
from lasttoken.engine.local.kernels.triton import TritonKernels, norm
from lasttoken.engine.local.kernels.triton.store import TritonStore
from tests.gpu import cases
from tests.gpu.cases import attended
from tests.support.stock import TOLERANCE

CASES = int(os.environ.get("CASES", 12))


def assert_close(found, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_same_recurrence(operation, batch, states, *inputs):
    expected_states = states.clone()
    expected = getattr(TorchKernels, operation)(expected_states, batch, *inputs)
    assert_close(getattr(TritonKernels, operation)(states, batch, *inputs), expected)
    assert_close(states, expected_states)


@pytest.mark.parametrize("seed", range(CASES))
def test_attention(seed):
    case = cases.attention_case(seed)
    assert_close(attended(TritonStore, *case), attended(TorchStore, *case))


@pytest.mark.parametrize("seed", range(CASES // 6))
def test_attention_in_sixteen_bits(seed):
    spec, *step = cases.attention_case(seed)
    spec = replace(spec, dtype=[torch.bfloat16, torch.float16][seed % 2])
    rounding = torch.finfo(spec.dtype).eps
    assert_close(attended(TritonStore, spec, *step), attended(TorchStore, spec, *step), 8 * rounding)


def test_a_context_of_more_splits_than_there_are():
    spec, step = cases.attention_case(0)[0], cases.batch_of([(4200, 1)], random.Random(0))
    spec = replace(spec, dtype=torch.float32, query_heads=2, heads=1)
    assert_close(attended(TritonStore, spec, *step), attended(TorchStore, spec, *step))


def test_a_key_that_is_not_finite_spoils_its_own_row_alone():
    spec, (batch, blocks) = cases.attention_case(0)[0], cases.batch_of([(130, 1), (3, 1)], random.Random(0))
    store = cases.filled_store(TritonStore, spec, batch, blocks)
    store.keys[batch.table[0] * 16] = torch.nan
    spoiled, other = store.attend(*cases.attention_inputs(spec, batch), batch, spec)
    assert spoiled.isnan().all() and other.isfinite().all()


@pytest.mark.parametrize("seed", range(CASES // 3))
def test_convolve(seed):
    draw = random.Random(seed)
    batch = cases.recurrent_batch(draw, seed % 4 == 3, longest=40)
    sizes = len(batch.tokens), draw.choice([5, 128, 200]), draw.randint(2, 5)
    assert_same_recurrence("convolve", batch, *cases.convolve_inputs(*sizes, seed % 2 == 0, seed % 3 > 0))


@pytest.mark.parametrize("seed", range(CASES // 3))
def test_recur(seed):
    draw = random.Random(seed)
    batch = cases.recurrent_batch(draw, seed % 4 == 3, longest=8)
    sizes = *draw.choice([(2, 2), (2, 1), (4, 2)]), *[(16, 32), (24, 20), (8, 100), (128, 64)][seed % 4]
    assert_same_recurrence("recur", batch, *cases.recur_inputs(len(batch.tokens), *sizes, delta=seed % 3 != 2))


@pytest.mark.parametrize("seed", range(CASES // 4))
def test_scan(seed):
    draw = random.Random(seed)
    batch = cases.recurrent_batch(draw, seed % 3 == 2, longest=12)
    sizes = len(batch.tokens), draw.choice([7, 128, 150]), draw.choice([4, 16, 20])
    assert_same_recurrence("scan", batch, *cases.scan_inputs(*sizes))


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma3RMSNorm])
@pytest.mark.parametrize("shape", [(1, 3, 2500), (1, 9, 3, 96)], ids=str)
def test_rms_norm(kind, shape):
    module, inputs = kind(shape[-1]).to(cases.DEVICE).requires_grad_(False), cases.normal(*shape) * 30
    module.weight.normal_()
    expected = module(inputs)
    norm.fuse(module)
    assert "forward" in vars(module)
    assert_close(module(inputs), expected)


def test_a_large_weight_in_sixteen_bits_keeps_its_offset():
    module = Gemma3RMSNorm(32).to(cases.DEVICE, torch.bfloat16).requires_grad_(False)
    module.weight.fill_(100)
    norm.fuse(module)
    assert "forward" in vars(module)
    assert_close(module(torch.ones_like(module.weight)), torch.full_like(module.weight, 101), 0.5)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: torch.nn.functional.layer_norm(x, (32,), eps=1e-6),
        lambda x: torch.nn.functional.rms_norm(x.view(-1, 16), (16,), eps=1e-6).view_as(x),
        lambda x: torch.nn.functional.rms_norm(x, (32,), eps=1e-5),
    ],
    ids=["centred", "grouped", "another epsilon"],
)
def test_a_norm_that_computes_something_else_keeps_its_own_code(other):
    module = type("OddRMSNorm", (LlamaRMSNorm,), {"forward": lambda _, x: other(x)})(32).to(cases.DEVICE)
    norm.fuse(module.requires_grad_(False))
    assert "forward" not in vars(module)
