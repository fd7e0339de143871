"""Every state equals stock's, in each way that vLLM can be run here."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from lasttoken.engine.protocol import Failure, NewToken, Prompt, Readings, Request, RowEnd, Span, Wanted
from lasttoken.engine.sampling import Sampling
from lasttoken.verifier.verifier import Verifier
from lasttoken.verifier.versions import Verifiers
from tests.support.models import END, SHAPE, TINY, save_tiny
from tests.support.services import ask, assert_exact_states, assert_greedy, service_on
from tests.support.stock import TOLERANCE, Stock, difference
from tests.vllm.servers import run_vllm, service_over

# Chunks cut every long prompt, and the store holds 23 blocks of 32 tokens.
TIGHT = ("--layers", "all", "--max-num-batched-tokens", 48, "--block-size", 32, "--num-gpu-blocks-override", 24)
ENDS = [END, *range(240, 250)]
SAMPLED = {"temperature": 1, "seed": 1}
PROJECTION = dict(zip((1, 4), np.random.default_rng(0).normal(size=(2, 64, 3)).astype(np.float32) / 8, strict=True))
STEP_AHEAD = """
def switch_on():
    from vllm.platforms.cpu import CpuPlatform

    settle = CpuPlatform.check_and_update_config

    def settle_ahead(config):
        settle(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(settle_ahead)
"""
INTERPRETED = """
from triton.backends import backends

backends["cpu"] = backends["nvidia"]  # vLLM looks for this name, and the interpreter uses no back end

from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

store = InterpreterBuilder.create_masked_store


def store_by_truth(self, pointers, value, mask, *more):  # it gives a mask made from a scalar as integers
    return store(self, pointers, value, TensorHandle(mask.data.astype(bool), mask.dtype), *more)


InterpreterBuilder.create_masked_store = store_by_truth
"""
# On a CPU, vLLM runs a delta net in bfloat16 alone, and its prefix cache fails for Mamba 2.
HYBRID = {name: value for name, value in SHAPE.items() if name != "num_hidden_layers"} | {
    "layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"],
    **{"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 32},
}
# name: (model, flags)
SETUPS = {
    "one_rank": ("llama", TIGHT),
    "two_ranks": ("llama", (*TIGHT, "--tensor-parallel-size", 2)),
    "step_ahead": ("qwen3", (*TIGHT, "--async-scheduling", "--distributed-executor-backend", "mp")),
    "gpu_runner": ("llama", TIGHT),
    "compiled": ("qwen3", TIGHT),
    "hybrid": ("nemotron_h", (*TIGHT, "--no-enable-prefix-caching")),
}


def step_ahead(folder):
    """vLLM schedules a step ahead on GPUs only. This installs a plugin that makes it do so here."""
    (folder / "step_ahead.py").write_text(STEP_AHEAD)
    (info := folder / "step_ahead-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: step-ahead\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nstep_ahead = step_ahead:switch_on\n")
    return {"PYTHONPATH": str(folder)}


def gpu_runner(folder):
    """The model runner that vLLM takes on a GPU needs Triton, whose interpreter runs here."""
    (folder / "sitecustomize.py").write_text(INTERPRETED)
    return {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}


@pytest.fixture(scope="module", params=SETUPS)
def service(request, tmp_path_factory):
    name, flags = SETUPS[request.param]
    with patch.dict(TINY, nemotron_h=("nemotron_h", HYBRID)):
        model = save_tiny(tmp_path_factory.mktemp(name), name, eos_token_id=ENDS)
    prepare = {"step_ahead": step_ahead, "gpu_runner": gpu_runner}.get(request.param)
    env = prepare and prepare(tmp_path_factory.mktemp("plugin"))
    with run_vllm(model, *flags, compiled=request.param == "compiled", env=env) as vllm, service_over(vllm) as service:
        yield service


@pytest.fixture
def stock(service):
    return Stock.of(service.settings.model)


def prompts(seed, *lengths):
    chance = random.Random(seed)
    return [[chance.randrange(6, 240) for _ in range(length)] for length in lengths]


def rows_of(reply):
    return list(enumerate(zip(reply["prompt_token_ids"], reply["token_ids"], strict=True)))


def test_every_layer_of_a_lone_answer(service, stock):
    reply = ask(service, prompts(0, 70), max_new_tokens=9, layers=list(range(5)), return_prompt_state=True)
    ((_, (prompt, answer)),) = rows_of(reply)
    expected = stock.states(prompt + answer)
    assert_greedy(reply, stock)
    for layer, (state,) in reply["hidden_by_layer"].items():
        assert difference(state, expected[int(layer)][-1]) <= TOLERANCE, layer
    assert difference(reply["prompt_hidden"][0], expected[-1][69]) <= TOLERANCE


def test_mixed_batches(service, stock):
    requests = [
        {"inputs": prompts(1, 1, 31, 32, 33, 90), "mode": "embed"},
        {"inputs": prompts(2, 3, 64), "max_new_tokens": 30, "n": 8, **SAMPLED},
        {"inputs": prompts(3, 47, 48, 49), "max_new_tokens": 1},
        {"inputs": prompts(4, 5, 20), "max_new_tokens": 12},
    ]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda request: ask(service, **request), requests))
    assert set(replies[1]["finish_reason"]) == {"eos_token", "length"}
    for reply in replies:
        assert_exact_states(reply, stock)


def test_after_a_prefix_hit_and_not_after_the_cache_is_cleared(service, stock):
    if stock.model.config.model_type == "nemotron_h":
        pytest.skip("vLLM runs it with no prefix cache here")
    (prompt,) = prompts(5, 200)
    ask(service, [prompt], max_new_tokens=2)
    before = service.stats().cached_tokens
    assert_exact_states(ask(service, [prompt, [*prompt[:170], 7, 8]], max_new_tokens=3), stock)
    assert (hit := service.stats().cached_tokens) > before
    inside = ask(service, [prompt[:40]], mode="embed", answers=[prompt[40:]], position="prompt")
    assert difference(inside["hidden"][0], stock.states(prompt)[-1][39]) <= TOLERANCE
    service.clear_prefix_cache()
    ask(service, [prompt], max_new_tokens=2)
    assert service.stats().cached_tokens == hit


def test_after_a_preemption(service, stock):
    options = {"max_new_tokens": 150, "min_tokens": 120, "return_prompt_state": True, "logprobs": True}
    reply = ask(service, prompts(6, *range(20, 32)), **options, **SAMPLED)
    assert service.stats().preemptions > 0
    assert_exact_states(reply, stock)
    for row, (prompt, answer) in rows_of(reply):
        assert difference(reply["prompt_hidden"][row], stock.states(prompt)[-1][-1]) <= TOLERANCE
        assert difference(reply["logprobs"][row], stock.logprobs(prompt + answer)[len(prompt) - 1 :]) <= TOLERANCE


def test_after_a_stop_string_with_no_second_pass(service, stock):
    """The tokens are bytes, and only a and b are likely."""
    a, b = stock.tokenizer("ab", add_special_tokens=False).input_ids
    options = {"stop": ["aab", "bbbb"], "logit_bias": {a: 30, b: 30}, "max_new_tokens": 9, "n": 12, **SAMPLED}
    before = service.stats().prompt_tokens
    final, text = (ask(service, prompts(7, 9), position=position, **options) for position in ("final", "text"))
    assert service.stats().prompt_tokens - before == 2 * 12 * 9
    assert "stop_sequence" in final["finish_reason"]
    assert_exact_states(final, stock)
    for row, (prompt, answer) in rows_of(text):
        inside = prompt + answer[: len(text["generated"][row])]
        assert difference(text["hidden"][row], stock.states(inside)[-1][-1]) <= TOLERANCE


def test_a_model_that_vllm_norms_only_for_its_logits(tmp_path):
    """MiMo is Qwen2 but for that. vLLM ignores its `head_dim`, and on a CPU needs heads of at least 32."""
    config = Path(save_tiny(tmp_path, "qwen2", use_sliding_window=False, num_attention_heads=2), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["MiMoForCausalLM"]}))
    with run_vllm(tmp_path) as vllm, service_over(vllm) as service:
        assert_exact_states(ask(service, prompts(0, 5, 40), max_new_tokens=4), Stock.of(tmp_path))


def hear(service, request, on_events=lambda events: None):
    """Straight from the engine: each row's answer, its readings and its end."""
    heard, done = [], threading.Event()

    def listen(events):
        heard.extend(events)
        on_events(heard)
        if isinstance(events[-1], Failure) or len(of(RowEnd)) == request.n * len(request.prompts):
            done.set()

    def of(kind, row=None):
        return [event for event in heard if isinstance(event, kind) and row in (None, getattr(event, "row", None))]

    service._engine.submit(request, listen)
    assert done.wait(1200)
    assert not of(Failure)
    for end in of(RowEnd):
        tokens = [*request.prompts[end.row // request.n].tokens, *(new.id for new in of(NewToken, end.row))]
        yield tokens, [values for each in of(Readings, end.row) for values in each.values], end


def assert_exact_span(stock, span, tokens, readings, end):
    states = [np.asarray(layer)[span.start :] for layer in stock.states(tokens)]
    assert difference(readings, sum(states[layer] @ matrix for layer, matrix in span.projection.items())) <= TOLERANCE
    assert difference(end.mean[2], states[2].mean(0)) <= TOLERANCE
    assert end.states.keys() == {*range(span.start + span.every - 1, len(tokens), span.every), len(tokens) - 1}
    for position, by_layer in end.states.items():
        assert difference(by_layer[4], states[4][position - span.start]) <= TOLERANCE


def test_a_span_reads_each_token_once_through_chunks_prefix_hits_and_preemptions(service, stock):
    sampling = Sampling(max_new_tokens=90, min_tokens=70, temperature=1, end_tokens=frozenset(ENDS))
    spans = [Span(start, True, 7, PROJECTION) for start in (0, 3, 59, 60) * 2]
    tokens = tuple(prompts(8, 60)[0])
    asked = [Prompt(tokens, sampling, Wanted((2, 4), span=span), seed) for seed, span in enumerate(spans)]
    before = service.stats().preemptions
    for row in hear(service, Request((*asked, Prompt(tokens, wanted=asked[1].wanted)), streamed=False)):
        assert_exact_span(stock, [*spans, spans[1]][row[2].row], *row)
    assert service.stats().preemptions > before


def test_a_pruned_row_ends_with_the_states_of_its_last_token(service, stock):
    span, pruned = Span(4, True, 5, PROJECTION), []
    prompt = Prompt((7, 8, 9, 10), Sampling(max_new_tokens=200, temperature=1), Wanted((2, 4), span=span), seed=0)
    request = Request((prompt,), n=3)

    def prune_two(heard):
        if len({event.row for event in heard}) == 3 and not pruned:
            pruned.append(service._engine.prune(request, [0, 2]))

    rows = list(hear(service, request, prune_two))
    assert {end.row: end.reason for *_, end in rows} == {0: "pruned", 1: "length", 2: "pruned"}
    for row in rows:
        assert_exact_span(stock, span, *row)


def test_positions_token_scores_and_pruning_as_they_are_served(service, stock, tmp_path, monkeypatch):
    drawn, inputs = SAMPLED | {"n": 4, "max_new_tokens": 40, "min_tokens": 20}, prompts(9, 5, 50)
    means = ask(service, inputs, position="mean", **drawn)
    probe = Verifier.from_linear(PROJECTION[1][:, 0], like=means, layer=2, running=True)
    probe.save(tmp_path / "own")
    monkeypatch.setattr(service, "_verifiers", Verifiers(tmp_path))
    scored = {"verifier": "own", "token_scores": True, "prune": True, "prune_horizon": 4}
    reply = ask(service, inputs, position="all", every=3, **scored, **drawn)
    for row, (prompt, answer) in rows_of(means):
        assert difference(means["hidden"][row], stock.states(prompt + answer)[-1][len(prompt) :].mean(0)) <= TOLERANCE
    for row, (prompt, answer) in rows_of(reply):
        states = stock.states(prompt + answer)
        assert difference(reply["hidden"][row], states[-1][reply["positions"][row]]) <= TOLERANCE
        assert reply["token_scores"][row] == pytest.approx(probe.score_tokens({2: states[2][len(prompt) :]}), abs=1e-4)
    for first, best in zip((0, 4), reply["best"], strict=True):
        reasons = reply["finish_reason"][first : first + 4]
        assert [reason == "pruned" for reason in reasons] == [row != best for row in range(4)]
    assert sum(reply["n_tokens"]) < sum(means["n_tokens"])


def test_the_fingerprint_and_the_tokens_under_each_option_are_those_of_our_own_engine(service, request):
    schema = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
    json_answer = {"type": "json_schema", "json_schema": {"schema": schema | {"additionalProperties": False}}}
    as_greedy = [{"temperature": 1, "seed": 0, **each} for each in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1})]
    # Triton's interpreter cannot run vLLM's own kernels for these.
    left_out = {"top_k", "top_p"} if request.node.callspec.id == "gpu_runner" else set()
    biased = {"logit_bias": {100: 4, 101: 4, 102: 4}}
    changes = [
        *({name: 1.9, **biased} for name in ("repetition_penalty", "frequency_penalty", "presence_penalty")),
        {"logit_bias": {END: 100}, "min_tokens": 5},
        {"logit_bias": {END: 100}, "ignore_eos": True},
        {"logit_bias": {99: 100}, "stop_token_ids": [99], "min_tokens": 2},
        {"response_format": json_answer},
        {"typical_p": 0.5, "temperature": 0},
    ]
    with service_on(service.settings.model, kernels="torch") as own:
        assert service.info()["fingerprint"] == own.info()["fingerprint"]
        for options in filter(left_out.isdisjoint, (*as_greedy, *changes)):
            found, expected = (ask(each, prompts(9, 6, 11), max_new_tokens=16, **options) for each in (service, own))
            # A schema lets any end token close the answer here, and only the tokenizer's own in vLLM.
            for field in ("generated", "finish_reason", *["token_ids"] * ("response_format" not in options)):
                assert found[field] == expected[field], options
