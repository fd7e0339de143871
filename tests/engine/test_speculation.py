"""Speculation changes how many steps an answer takes, and nothing else."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

from lasttoken.model.hardware import cpu_has
from lasttoken.verifier.verifier import Verifier
from lasttoken.verifier.versions import Verifiers
from tests.support.models import save_tiny
from tests.support.services import ask, assert_exact_states, service_on
from tests.support.stock import TOLERANCE, Stock, difference

pytestmark = pytest.mark.skipif(not cpu_has("avx2"), reason="it needs the compiled kernels")
PROMPT = list(range(40, 60))
# A bias that leaves two tokens, so that guesses are often right and often wrong.
COIN = {"logit_bias": {"70": 100, "71": 100}, "temperature": 1, "seed": 0}


@pytest.fixture(scope="module", params=["qwen2", "gemma2"])
def pair(request, tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp(request.param), request.param)
    with ExitStack() as stack:
        yield Stock.of(path), *(stack.enter_context(service_on(path, speculate=on)) for on in (True, False))


def counted(service, inputs, **parameters):
    before = service.stats()
    reply = ask(service, inputs, **{"max_new_tokens": 60, "ignore_eos": True} | parameters)
    after = service.stats()
    return reply, after.steps - before.steps, after.wasted_draft_tokens - before.wasted_draft_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {"70": 100}},
        COIN,
        COIN | {"n": 2, "frequency_penalty": 0.2, "repetition_penalty": 1.001},
        COIN | {"stop": ["aaaa"]},
        COIN | {"stop_token_ids": [71], "min_tokens": 30, "ignore_eos": False},
    ],
)
def test_tokens_scores_and_states_stay_as_they_are(pair, options):
    stock, *services = pair
    (fast, fewer, _), (plain, steps, wasted) = (counted(each, [PROMPT], logprobs=True, **options) for each in services)
    assert fewer < steps
    assert wasted == 0
    assert [fast[key] for key in ("token_ids", "generated", "finish_reason")] == [
        plain[key] for key in ("token_ids", "generated", "finish_reason")
    ]
    for ours, theirs in zip(fast["logprobs"], plain["logprobs"], strict=True):
        assert difference(ours, theirs) <= TOLERANCE
    assert_exact_states(fast, stock)


def test_token_scores_and_pruning_stay_as_they_are(pair, tmp_path, monkeypatch):
    stock, *services = pair
    like, weight = ask(services[0], [PROMPT], mode="embed", position="mean"), random.Random(0).choices([-1, 1], k=64)
    probe = Verifier.from_linear(np.array(weight) / 8, like=like, layer=2, running=True)
    probe.save(tmp_path / "own")
    for each in services:
        monkeypatch.setattr(each, "_verifiers", Verifiers(tmp_path))
    asked = COIN | {"n": 3, "verifier": "own", "token_scores": True, "prune": True, "prune_horizon": 40}
    (fast, fewer, _), (plain, steps, _) = (counted(each, [PROMPT], position="all", **asked) for each in services)
    assert fewer < steps
    assert (fast["best"], fast["finish_reason"]) == (plain["best"], plain["finish_reason"])
    assert sorted(fast["finish_reason"]) == ["length", "pruned", "pruned"]
    for row, answer in enumerate(fast["token_ids"]):
        states = [layer[len(PROMPT) :] for layer in stock.states(PROMPT + answer)]
        assert difference(fast["hidden"][row], states[-1]) <= TOLERANCE
        assert fast["token_scores"][row] == pytest.approx(probe.score_tokens({2: states[2]}), abs=1e-4)


def test_kept_guesses_serve_as_a_prefix(pair):
    stock, service, _ = pair
    prompt = PROMPT[::-1]
    answer = counted(service, [prompt], **COIN)[0]["token_ids"][0]
    before = service.stats().cached_tokens
    assert_exact_states(ask(service, [[*prompt, *answer, 10]], max_new_tokens=1), stock)
    assert service.stats().cached_tokens - before == len(prompt + answer)


def test_it_stops_guessing_where_guesses_fail(pair):
    _, service, _ = pair
    prompt = random.Random(0).choices(range(10, 250), k=150)
    *_, wasted = counted(service, [prompt], temperature=100, seed=0, max_new_tokens=100)
    assert 0 < wasted < 20


def test_a_full_step_has_no_guesses(pair):
    _, service, _ = pair
    *_, wasted = counted(service, [PROMPT], n=32, **COIN)
    assert wasted == 0
