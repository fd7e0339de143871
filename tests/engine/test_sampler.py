import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from lasttoken.engine.local import steering as steering_module
from lasttoken.engine.local.sampler import choose, read
from lasttoken.engine.local.sequence import Sequence
from lasttoken.engine.local.steering import Steering
from lasttoken.engine.protocol import Prompt, TokenLogprob
from lasttoken.engine.sampling import Sampling


def draws(logits, count, **sampling):
    rows = [Sequence(Prompt((0,), Sampling(1, **sampling), seed=row)) for row in range(count)]
    return choose(Steering().apply(logits.expand(count, -1), rows)[0], rows)


FILTERS = [
    {},
    {"top_k": 5},
    {"top_p": 0.7},
    {"top_k": 8, "top_p": 0.6},
    {"top_k": 10**30, "top_p": 0.999},
    {"top_k": -1, "min_p": 0.2},
    {"top_p": 0.8, "min_p": 0.1},
    {"typical_p": 0.5},
    {"top_k": 12, "top_p": 0.95, "typical_p": 0.8},
]


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_draws_follow_the_distribution_that_transformers_would_use(options):
    logits = torch.randn(1, 23, generator=torch.Generator().manual_seed(0))
    warped = TemperatureLogitsWarper(0.8)(None, logits)
    warpers = [TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper, TypicalLogitsWarper]
    for name, warper in zip(("top_k", "top_p", "min_p", "typical_p"), warpers, strict=True):
        warped = warper(options[name])(None, warped) if options.get(name, 0) > 0 else warped
    expected = warped[0].softmax(-1)
    found = draws(logits, 4000, temperature=0.8, **options).bincount(minlength=23) / 4000
    assert (found - expected).abs().max() < 0.025
    assert not found[expected == 0].any()


def test_a_row_draws_the_same_among_rows_with_other_options():
    def rows():
        samplings = [Sampling(1, temperature=t, **options) for options in FILTERS for t in (0, 0.7, 1.5)]
        return [Sequence(Prompt((0,), sampling, seed=seed)) for seed, sampling in enumerate(samplings)]

    logits = 2 * torch.randn(len(rows()), 2000, generator=torch.Generator().manual_seed(0))
    alone = [choose(own[None], [row]) for own, row in zip(logits, rows(), strict=True)]
    assert torch.equal(choose(logits, rows()), torch.cat(alone))


def test_a_step_is_the_same_few_operations_for_any_batch_and_length_and_waits_once():
    """A tensor on the meta device has no values, so the first attempt to read one raises."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            sent = [each.numel() for each in arguments if isinstance(each, torch.Tensor) and each.is_cpu]
            self.seen.append((operation, sent))
            return operation(*arguments, **options or {})

    def second_step(copies, length):
        steered = {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {1: 2}, "min_tokens": 10**6}
        samplings = [Sampling(10**6, frozenset([0]), temperature=t, **steered, **f) for f in FILTERS for t in (0, 1)]
        rows = [Sequence(Prompt((1,) * length, sampling, seed=0)) for sampling in samplings * copies]
        logits, steering = torch.empty(len(rows), 999, device="meta"), Steering()
        for added in (length, 1):
            for row in rows:
                row.output += [2] * added
            with Recorder() as recorder:
                recorder.seen = []
                tokens = choose(steering.apply(logits, rows)[0], rows)
                with pytest.raises(NotImplementedError, match="copy out of meta"):
                    read(logits, list(range(len(rows))), tokens, [5] * len(rows))
        return recorder.seen

    few, many, long = second_step(1, 3), second_step(7, 3), second_step(1, 3000)
    assert few == long and [operation for operation, _ in few] == [operation for operation, _ in many]


def test_tokens_are_read_with_the_scores_that_each_row_asked_for():
    logits = torch.tensor([[0.0, 2.0, 1.0], [torch.nan, 0.0, 0.0], [3.0, 1.0, 2.0]])
    first, _, last = logits.log_softmax(-1).tolist()
    assert read(logits, [2, 0, 1, 2], torch.tensor([1, 2, 0, 0]), [1, 20, None, 0]) == [
        (1, TokenLogprob(last[1], ((0, last[0]),)), True),
        (2, TokenLogprob(first[2], ((1, first[1]), (2, first[2]), (0, first[0]))), True),
        (0, None, False),
        (0, TokenLogprob(last[0]), True),
    ]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(value):
    for options in FILTERS:
        assert draws(torch.full((1, 23), value), 8, temperature=1, **options).max() < 23


def test_counts_follow_rows_that_come_and_go(monkeypatch):
    monkeypatch.setattr(steering_module, "_KEPT_ROWS", 4)
    draw, generator, steering = random.Random(0), torch.Generator().manual_seed(0), Steering()
    choices = {
        "repetition_penalty": [1, 0.7, 1.3],
        "frequency_penalty": [0, -0.5, 1.5],
        "presence_penalty": [0, 0.25],
        "logit_bias": [{}, {3: 4.0, 7: -2.0}],
        "min_tokens": [0, 5],
    }

    def new_row():
        sampling = Sampling(1000, frozenset([11]), **{name: draw.choice(values) for name, values in choices.items()})
        return Sequence(Prompt(tuple(draw.choices(range(11), k=4)), sampling))

    def expected(logits, row):
        sampling = row.sampling
        for token, logit in enumerate(logits.tolist()):
            logit += sampling.logit_bias.get(token, 0)
            if token in (*row.prompt, *row.output):
                logit = logit / sampling.repetition_penalty if logit > 0 else logit * sampling.repetition_penalty
            logit -= sampling.frequency_penalty * row.output.count(token)
            logit -= sampling.presence_penalty * (token in row.output)
            yield torch.finfo().min if token == 11 and len(row.output) < sampling.min_tokens else logit

    rows = [new_row() for _ in range(9)]
    for _ in range(150):
        rows[draw.randrange(4)] = new_row()
        batch = draw.sample(rows, draw.randint(1, 6))
        logits = torch.randn(len(batch), 12, generator=generator)
        before = logits.clone()
        for row, own, steered in zip(batch, logits, steering.apply(logits, batch)[0], strict=True):
            assert steered.tolist() == pytest.approx(list(expected(own, row)), abs=1e-4)
            if draw.random() < 0.9:  # or the step is tried again
                row.append(draw.randrange(11))
        assert torch.equal(logits, before)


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
