"""Every architecture, on every set of kernels that takes it, against stock transformers in float32.

The states of these models stay under a few hundred. For a model whose states run to thousands, the bound
is 1e-5 of the largest component: see `test_large_states_are_exact_relative_to_their_size`.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lasttoken.api.request import Parameters, PredictRequest
from lasttoken.model.hardware import cpu_has
from lasttoken.service.results import Extras
from tests.support.models import GPT2, SMOL, TINY, save_tiny
from tests.support.services import ask, assert_exact_states, assert_greedy, service_on
from tests.support.stock import TOLERANCE, Stock, difference

LEAN = {SMOL, "llama", "qwen2", "qwen3", "mistral", "gemma3", "phi3", "smollm3", "lean_hybrid"}
STOCK = {"long_rope"}
RECURRENT = {"hybrid", "lean_hybrid", "hybrid_moe"}
CASES = [
    *((name, {}) for name in (SMOL, GPT2, *TINY)),
    *((name, {"kernels": "torch"}) for name in ("mistral", "hybrid")),
    *((name, {"runner": "stock"}) for name in ("gemma2", "hybrid")),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join([case[0].split("/")[-1], *case[1]]))
def case(request, tmp_path_factory):
    """A small token budget, so that prefill is chunked, and a store of a few hundred tokens."""
    name, settings = request.param
    path = save_tiny(tmp_path_factory.mktemp(name), name) if name in TINY else name
    store_mb = {SMOL: 12, GPT2: 9}.get(name, 1)
    with service_on(path, max_batch_tokens=24, kv_cache_mb=store_mb, **settings) as service:
        yield name, settings, service, Stock.of(path)


def prompts(count, seed, longest=45):
    draw = random.Random(seed)
    return [draw.choices(range(10, 250), k=draw.randint(1, longest)) for _ in range(count)]


def packed_only(service):
    if service.info()["runner"] != "packed":
        pytest.skip("the stock runner has no prefix reuse")


def test_the_runner_follows_the_layers(case):
    name, settings, service, _ = case
    stock = name in STOCK or "runner" in settings
    compiled = "lean" if name in LEAN else "compiled"
    kernels = "torch" if stock or "kernels" in settings or not cpu_has("avx2") else compiled
    assert (service.info()["runner"], service.info()["kernels"]) == ("stock" if stock else "packed", kernels)


def test_alone_with_every_layer_and_logprobs(case):
    name, _, service, stock = case
    prompt, depth = list(range(20, 55)), service.info()["layers"]
    reply = ask(service, [prompt], max_new_tokens=10, layers=list(range(depth + 1)), logprobs=True)
    tokens = prompt + reply["token_ids"][0]
    for layer, states in enumerate(stock.states(tokens)):
        bound = max(TOLERANCE, 1e-5 * states[-1].abs().max())
        assert difference(reply["hidden_by_layer"][str(layer)][0], states[-1]) <= bound
    assert_exact_states(reply, stock)
    if name == "long_rope":  # the answer crosses the length where the rotation changes, and `generate` never switches
        assert tokens[35:] == [stock.logits(tokens[:end])[-1].argmax() for end in range(35, len(tokens))]
    else:
        assert reply["token_ids"][0] == stock.greedy(prompt, 10)
        assert difference(reply["logprobs"][0], stock.logprobs(tokens)[len(prompt) - 1 :]) <= TOLERANCE


def test_in_a_mixed_batch(case):
    *_, service, stock = case
    reply = ask(service, prompts(6, seed=1, longest=30), max_new_tokens=8)
    assert_exact_states(reply, stock)
    assert_greedy(reply, stock)
    assert_exact_states(ask(service, prompts(5, seed=2, longest=90), mode="embed"), stock)


def test_under_fifty_callers_some_of_whom_leave(case):
    *_, service, stock = case
    texts = prompts(50, seed=3, longest=14)

    def caller(index):
        if index % 5 == 4:
            return service.submit(PredictRequest(inputs=[texts[index]])).cancel()
        return ask(service, [texts[index]], mode="embed" if index % 5 == 3 else "generate", max_new_tokens=index % 7)

    with ThreadPoolExecutor(50) as pool:
        replies = list(pool.map(caller, range(50)))
    for text, reply in zip(texts, replies, strict=True):
        if reply:
            assert reply["prompt_token_ids"] == [text]
            assert_exact_states(reply, stock)
            assert_greedy(reply, stock)
    ask(service, [[10]], mode="embed")  # queued behind every cancellation
    assert service.stats().kv_used_tokens == 0


def test_after_a_prefix_hit(case):
    name, _, service, stock = case
    packed_only(service)
    prompt = list(range(100, 150))
    ask(service, [prompt], max_new_tokens=2)
    # A recurrent state is saved at a prompt's last whole block, and where two prompts have been seen to part.
    hits = (48, 0, 16, 32) if name in RECURRENT else (48, 16, 32, 32)
    for again, skipped in zip((prompt, prompt[:32], [*prompt[:40], 11], [*prompt[:40], 12]), hits, strict=True):
        before = service.stats().cached_tokens
        reply = ask(service, [again], max_new_tokens=3)
        assert service.stats().cached_tokens - before == skipped
        assert_exact_states(reply, stock)
        assert_greedy(reply, stock)


def test_several_answers_share_one_prefill_and_one_scoring_of_the_prompt(case):
    *_, service, stock = case
    packed_only(service)
    prompt, before = list(range(200, 163, -1)), service.stats().computed_tokens
    parameters = Parameters(n=4, temperature=1, seed=0, max_new_tokens=3, return_token_ids=True, logprobs=True)
    call = service.submit(PredictRequest(inputs=[prompt], parameters=parameters), Extras(prompt_logprobs=True))
    reply = call.reply()
    assert service.stats().computed_tokens - before == len(prompt) + sum(reply["n_tokens"])
    assert len({tuple(answer) for answer in reply["token_ids"]}) > 1
    assert_exact_states(reply, stock)
    for row in call.rows():
        assert difference([token.logprob for token in row.prompt_tokens[1:]], stock.logprobs(prompt)) <= TOLERANCE


def test_after_preemption(case):
    name, _, service, stock = case
    capacity, before = service.stats().kv_capacity_tokens, service.stats().preemptions
    if name in STOCK:
        pytest.skip("the answers would cross the length where the rotation changes")
    # Each row is admitted with room for one more block, and needs three.
    rows = min(capacity // 64, 8)
    length = min(capacity // rows // 16 * 16 - 18, 200)
    inputs = [[10 + row, *range(30, 29 + length)] for row in range(rows)]
    reply = ask(service, inputs, max_new_tokens=40, ignore_eos=True)
    assert service.stats().preemptions > before
    assert_exact_states(reply, stock)
    assert_greedy(reply, stock)


def test_large_states_are_exact_relative_to_their_size(tmp_path):
    path = save_tiny(tmp_path, "qwen3", edit=lambda model: model.model.norm.weight.mul_(4096))
    with service_on(path) as service:
        reply = ask(service, prompts(3, seed=4), mode="embed")
    assert np.abs(reply["hidden"]).max() > 5000
    assert_exact_states(reply, Stock.of(path), 1e-5 * np.abs(reply["hidden"]).max())


def test_float32_weights_that_would_not_survive_sixteen_bits_are_kept_whole(tmp_path):
    path = save_tiny(tmp_path, "llama", edit=lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(1.003))
    with service_on(path) as service:
        assert_exact_states(ask(service, prompts(3, seed=5), max_new_tokens=4), Stock.of(path), 2e-5)


@pytest.mark.parametrize("name", [SMOL, "lean_hybrid", "hybrid_moe"])
def test_bfloat16_stays_packed_and_is_no_worse_than_stock_bfloat16(name, tmp_path):
    # Every expert runs: in so small a model, a rounding that picks another one moves stock's own states by a third.
    path = save_tiny(tmp_path, name, num_experts_per_tok=4) if name in TINY else name
    exact, rough = Stock.of(path), Stock(path, torch.bfloat16)
    texts = [
        exact.tokenizer(f"{count} birds sat on a wire, and then {count + 3} more came along. How many now?").input_ids
        for count in range(8)
    ]
    with service_on(path, dtype="bfloat16") as service:
        assert service.info()["runner"] == "packed"
        reply = ask(service, texts, mode="embed")
        if service.info()["kernels"] == "lean":
            assert reply["hidden"][3] == ask(service, texts[3:4], mode="embed")["hidden"][0]
    expected = [exact.states(text)[-1][-1] for text in texts]
    ours = np.mean([difference(state, right) for state, right in zip(reply["hidden"], expected, strict=True)])
    theirs = np.mean([difference(rough.states(t)[-1][-1], right) for t, right in zip(texts, expected, strict=True)])
    assert ours <= 1.5 * theirs


@pytest.mark.skipif(not cpu_has("avx2"), reason="the compiled kernels need AVX2")
@pytest.mark.parametrize("name", ["qwen3", "lean_hybrid", "hybrid_moe"])
def test_the_number_of_threads_changes_no_bit(name, tmp_path, monkeypatch):
    path, replies = save_tiny(tmp_path, name), []
    for threads in (1, 3):
        for module in ("runners.lean", "kernels.cpu.layers", "kernels.cpu.store", "kernels.cpu.recurrent"):
            monkeypatch.setattr(f"lasttoken.engine.local.{module}.team_size", lambda threads=threads: threads)
        with service_on(path) as service:
            assert service.info()["kernels"] != "torch"
            replies.append(ask(service, prompts(12, seed=0, longest=90), max_new_tokens=8))
    assert replies[0]["hidden"] == replies[1]["hidden"]
