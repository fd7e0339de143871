import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lasttoken.engine.local.sampler import choose
from lasttoken.engine.local.sequence import Sequence
from lasttoken.engine.protocol import Prompt
from lasttoken.engine.sampling import Sampling


def draws(logits, count, **sampling):
    rows = [Sequence(Prompt((0,), Sampling(1, **sampling), seed=row)) for row in range(count)]
    return torch.tensor(choose(logits.expand(count, -1), rows))


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (8, 0.6), (10**30, 0.999)])
def test_draws_follow_the_distribution_that_transformers_would_use(top_k, top_p):
    logits = torch.randn(1, 23, generator=torch.Generator().manual_seed(0))
    warped = TemperatureLogitsWarper(0.8)(None, logits)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 23)(None, warped))
    expected = warped[0].softmax(-1)
    found = draws(logits, 4000, temperature=0.8, top_k=top_k, top_p=top_p).bincount(minlength=23) / 4000
    assert (found - expected).abs().max() < 0.025
    assert not found[expected == 0].any()


def test_a_wide_nucleus_is_not_cut_short():
    assert 1700 < draws(-torch.arange(4000.0)[None] * 1e-6, 200, temperature=1, top_p=0.5).max() <= 2000


@pytest.mark.parametrize("extreme", [1e-320, 1e308])
def test_extreme_factors_still_give_a_token(extreme):
    tokens = draws(torch.tensor([[1.0, 5.0, -torch.inf]]), 20, temperature=extreme, repetition_penalty=extreme)
    assert set(tokens.tolist()) <= {0, 1}


def test_rounding_in_the_logits_does_not_move_a_seeded_draw():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 50_000, generator=generator)
    rounded = logits + 2e-5 * torch.randn(1, 50_000, generator=generator)
    assert torch.equal(draws(logits, 300, temperature=1), draws(rounded, 300, temperature=1))
