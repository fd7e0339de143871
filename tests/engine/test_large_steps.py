"""Steps of a GPU's default size, 4,096 tokens and 128 rows, on each set of kernels that a CPU runs."""

import random

import pytest

from lasttoken.engine.local.runners.lean import LeanRunner
from tests.support.models import save_tiny
from tests.support.services import ask, assert_exact_states, assert_greedy, service_on
from tests.support.stock import TOLERANCE, Stock, difference

CASES = [
    ("qwen2", {}),  # the lean step, with a window
    ("lean_hybrid", {}),
    ("gemma2", {}),  # it caps what its head gives
    ("hybrid_moe", {}),
    ("gpt_oss", {"kernels": "torch"}),
    ("hybrid", {"kernels": "torch"}),
    ("gemma2", {"runner": "stock"}),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join([case[0], *case[1].values()]))
def case(request, tmp_path_factory):
    name, settings = request.param
    path = save_tiny(tmp_path_factory.mktemp(name), name, max_position_embeddings=2048)
    with service_on(path, max_batch_tokens=4096, kv_cache_mb=128, **settings) as service:
        yield service, Stock.of(path)


def texts(*lengths):
    draw = random.Random(sum(lengths))
    return [draw.choices(range(10, 250), k=length) for length in lengths]


def test_every_token_of_long_prompts_is_scored(case):
    service, stock = case
    prompts = texts(700, 3, 1300, 513, 1, 1100, 700)  # more than one step holds
    reply = ask(service, prompts, mode="embed", logprobs=True)
    assert_exact_states(reply, stock)
    for prompt, logprobs in zip(prompts, reply["logprobs"], strict=True):
        assert len(logprobs) == len(prompt) - 1
        assert not logprobs or difference(logprobs, stock.logprobs(prompt)) <= TOLERANCE


def test_more_rows_than_a_step_holds(case):
    service, stock = case
    before = service.stats()
    reply = ask(service, texts(*range(20, 50), *[31] * 110), max_new_tokens=3, ignore_eos=True)
    assert service.stats().steps - before.steps < 16
    some = {name: reply[name][::9] for name in ("hidden", "prompt_token_ids", "token_ids")}
    assert_exact_states(some, stock)
    assert_greedy(some, stock)


def test_the_lean_step_holds_few_logits_at_once(tmp_path, monkeypatch):
    path, run, steps = save_tiny(tmp_path, "llama", max_position_embeddings=2048), LeanRunner.run, []
    with service_on(path, max_batch_tokens=4096) as service:
        monkeypatch.setattr(LeanRunner, "run", lambda runner, step: steps.append(step) or run(runner, step))
        ask(service, texts(700, 700), mode="embed", logprobs=True)
        assert max(len(list(step.logit_places())) for step in steps) == 256
        ask(service, texts(2000, 2000), mode="embed")
        assert steps[-1].tokens == 4000
