import math
from dataclasses import replace

import httpx
import pytest

from bench import streams
from bench.models import load_encoder
from bench.plan import Inputs, Plan
from bench.questions import made_up_questions
from bench.results import Results
from bench.sections import accuracy, limit, load, long
from bench.servers import Server
from bench.speed import time_contender
from bench.turns import take_turns
from bench.workloads import Workload, build_workloads


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """Three contenders on a tiny random model, with short prompts of mixed lengths."""
    from transformers import LlamaConfig

    folder = tmp_path_factory.mktemp("config")
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaConfig(vocab_size=256, initializer_range=0.1, eos_token_id=list(range(0, 256, 3)), **shape).save_pretrained(
        folder
    )
    plan = Plan(str(folder), random_weights=True, rounds=2, overrides={"batch_size": 2, "state_batch_tokens": 300})
    workloads = build_workloads(made_up_questions(), load_encoder(plan))
    small = {name: replace(w.first(3), max_new_tokens=min(w.max_new_tokens, 6)) for name, w in workloads.items()}
    results = Results("", {})
    inputs = Inputs(plan, [], small, results.records)
    contenders = {name: time_contender(name, inputs) for name in ("baseline", "careful", "engine")}
    for record in take_turns(contenders, plan, math.inf):
        results.add(record)
    return inputs


@pytest.mark.slow
def test_contenders_do_the_same_work_in_each_round(timed):
    assert [record.get("reason") or len(record["runs"]) for record in timed.records] == [2] * 18
    answers = {record["part"]: record for record in timed.records if record["workload"] == "answers"}
    assert answers["baseline"]["openings"] == answers["careful"]["openings"]
    assert len(set(answers["baseline"]["lengths"])) > 1
    assert answers["baseline"]["runs"][0]["tokens"] == sum(answers["baseline"]["lengths"])
    assert [record["lengths"] for record in timed.records if record["workload"] == "reasoning"] == [[6] * 8] * 3


@pytest.mark.slow
def test_accuracy_passes_true_states_and_catches_a_wrong_one(timed):
    first = timed.records[0]
    early = first | {"part": "early", "samples": [row | {"ids": row["ids"][:-1]} for row in first["samples"]]}
    found = {row["contender"]: row for row in accuracy.measure(replace(timed, records=[*timed.records, early]))}
    assert found["baseline"]["error"] < 1e-3
    assert found["careful"]["error"] < 1e-3
    assert found["engine"]["error"] < max(1e-3, 1.5 * found["engine"].get("stock_bfloat16_error", 0))
    assert found["early"]["error"] > 0.5


def test_limit_reads_a_shared_prefix_once_and_drops_finished_rows():
    workload = Workload("w", [], max_new_tokens=3, n=4, prompts=[[1, 2, 3], [1, 2, 4]])
    step_seconds = {1: 10, 8: 20, 32: 40, 64: 80, 512: 512}
    assert limit.limit(workload, [1] * 7 + [3], step_seconds) == pytest.approx(10 / (4 + 20 + 10 + 10))


@pytest.fixture
def server(smol_server):
    with httpx.Client(base_url=smol_server, timeout=120) as http:
        yield Server(smol_server, 0, 0, http)


@pytest.mark.slow
def test_long_answer_goes_on_past_an_end_token(server):
    body = {"inputs": "What is the capital of France?", "parameters": {"return_token_ids": True}}
    reply = server.post("/predict", body)
    stream = streams.stream_predict(server, reply["prompt_token_ids"][0])
    assert stream.tokens == reply["token_ids"][0]

    answered = reply["prompt_token_ids"][0] + reply["token_ids"][0][:-1]
    gaps, _ = long.long_answer(server, answered, 8)
    assert len(answered) < min(gaps) <= max(gaps) == len(answered) + 6


@pytest.mark.slow
def test_load_sends_every_prompt(server):
    found = load.serve_clients(lambda ids: streams.stream_predict(server, ids, max_new_tokens=3), [[504, 3575]] * 3, 2)
    assert (found["clients"], found["requests"]) == (2, 3)
    assert 0 < found["first_token_seconds"][0] <= found["first_token_seconds"][1]
