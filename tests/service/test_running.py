"""A running head from training to serving, on a tiny model. An answer is right if it has an early low token."""

import json
from dataclasses import replace

import numpy as np
import openai
import pytest

from lasttoken import Client, StateStore, Verifier, train_verifier
from lasttoken.answer.candidate import Candidate
from lasttoken.answer.horizon import Trace, spent
from lasttoken.answer.policy import Policy
from lasttoken.answer.pruning import Pruning
from lasttoken.answer.replay import Episode, replay
from lasttoken.api.request import input_seeds
from lasttoken.client.stored import states_of
from lasttoken.core.errors import InvalidInput
from lasttoken.data.question import Question
from lasttoken.grading.grader import Grader
from lasttoken.model.reasoning import answer_of
from lasttoken.service.deciding import _DRAW_STRIDE
from lasttoken.store.writer import StoreWriter
from lasttoken.verifier.recipe import Recipe
from lasttoken.verifier.running import RunningHead
from tests.server.serving import events, served
from tests.support.models import END, save_tiny
from tests.support.services import ask, service_on
from tests.support.stock import Stock
from tests.support.stores import sample

RECIPE = Recipe(grading="contains", chat=False, n=4, temperature=1, max_new_tokens=24)
DRAW = {"chat": False, "n": 4, "temperature": 1, "max_new_tokens": 24, "seed": 5}
SCORED = DRAW | {"verifier": "live", "token_scores": True}
PRUNED = SCORED | {"prune": True, "prune_horizon": 10}
PROMPTS = [f"Question {number}" for number in range(80)]
FEW = PROMPTS[:6]


def plant(model):
    model.model.embed_tokens.weight[:50, 0] += 3


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("running")
    model = save_tiny(folder / "model", "llama", edit=plant, eos_token_id=[END, *range(240, 260)])
    with service_on(model, data_dir=folder, kernels="torch") as service:
        yield service


@pytest.fixture(scope="module")
def store(service):
    reply = ask(service, PROMPTS, position="all", layers=[0, 2], return_prompt_state=True, **DRAW)
    samples = [
        sample(row // 4, str(ids), int(min(ids[:4]) < 50), question=PROMPTS[row // 4], n_tokens=len(ids), **more)
        for row, (ids, cut) in enumerate(zip(reply["token_ids"], reply["hit_cap"], strict=True))
        for more in [{"hit_cap": cut, "generated": True, "mean_logprob": -5}]
    ]
    with StoreWriter(service.settings.data_dir / "store", RECIPE.model_dump(mode="json"), every=1) as writer:
        writer.append(samples, states_of(reply))
        writer.commit(complete=True)
    return StateStore(writer.path)


@pytest.fixture(scope="module")
def live(service, store):
    quick = {"num_epochs": 2, "test_split": 0.25, "val_split": 0.2, "calibration_split": 0.1}
    result = train_verifier(store=store.path, name="live", data_dir=service.settings.data_dir, **quick)
    return Verifier.load(result.outputs[0].parent)


@pytest.fixture(scope="module")
def http(service, live):
    with served(service.settings, service) as http:
        yield http


def save(service, name, verifier):
    verifier.save(service.settings.data_dir / "verifiers" / name)


def traces(reply, first, count):
    rows = zip(reply["token_scores"][first : first + count], reply["hit_cap"][first:], strict=False)
    return [Trace(np.arange(len(scores)) + 1, np.array(scores), not cut, False) for scores, cut in rows]


def test_reading_every_token_finds_what_the_last_one_does_not_show(service, live):
    report = json.loads((service.settings.data_dir / "verifiers" / "live" / "report.json").read_text())
    tokens = report["tokens"]
    assert set(tokens["validation"]["heads"]) == {"last_token", "layers", "mean", "gate", "attention", "combined"}
    assert report["verifier"]["head"] == tokens["final"] != "last_token"
    assert tokens["last_token"]["lead_interval"][0] > 0
    assert {each["length"]: each["auroc"] for each in tokens["by_length"]}[4] > 0.9
    assert tokens["pruning"]["token_share"] < 1


def test_served_scores_equal_those_of_the_store_and_cut_off_rows_have_one(service, store, live):
    reply = ask(service, FEW, **SCORED)
    for found, expected in zip(reply["token_scores"], live.token_scores(store, range(24)), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    assert reply["score"] == [scores[-1] for scores in reply["token_scores"]]
    assert reply["score"] == pytest.approx(live.score(store)[:24], abs=1e-4)
    assert 0 < sum(reply["hit_cap"]) < 24
    assert not any(reply["hit_cap"][4 * index + best] for index, best in enumerate(reply["best"]))
    whole = reply["hit_cap"].index(0)
    given = {"mode": "embed", "answers": [reply["token_ids"][whole]], "chat": False}
    supplied = ask(service, FEW[whole // 4], verifier="live", token_scores=True, **given)
    assert supplied["token_scores"][0] == pytest.approx(reply["token_scores"][whole], abs=1e-4)
    with pytest.raises(InvalidInput, match="reads every token"):
        live.score(np.zeros((1, 64)))


@pytest.mark.parametrize(("every", "skipped"), [(1, 0), (1, 1), (3, 0)])
def test_each_pooling_is_its_formula_on_the_stock_states(service, live, every, skipped):
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(2, 64, 6)) / 20, random.normal(size=6)
    lines, poolings = random.normal(size=(2, 5)) / 3, ["last", "mean", "gate", "attention"]
    head = RunningHead(weight, bias, np.array([1, 9]), lines, np.zeros(6), [1, 4], poolings, every, skipped)
    save(service, "formula", replace(live, running=head))
    reply = ask(service, "Hi", verifier="formula", token_scores=True, max_new_tokens=12, ignore_eos=True)
    prompt = reply["prompt_token_ids"][0]
    states = Stock.of(service.settings.model).states(prompt + reply["token_ids"][0])
    read = states[1].numpy()[len(prompt) :] @ weight[0] + states[4].numpy()[len(prompt) :] @ weight[1] + bias
    for count, score in enumerate(reply["token_scores"][0], 1):
        seen = read[[at - 1 for at in range(1, count) if at % every == 0 and at > skipped] + [count - 1]].T
        gated = np.average(seen[2], weights=1 / (1 + np.exp(-seen[4]))), np.average(seen[3], weights=np.exp(seen[5]))
        line = lines[0] + (lines[1] - lines[0]) * min(1, (count - 1) / 8)
        assert score == pytest.approx(1 / (1 + np.exp(-line @ [seen[0, -1], seen[1].mean(), *gated, 1])), abs=1e-4)


def test_pruning_ends_the_rows_that_the_replay_ends_and_frees_them(service, live):
    whole, before = ask(service, FEW, **SCORED), service.stats().generated_tokens
    reply = ask(service, FEW, **PRUNED)
    rule = Pruning(horizon=10)
    assert reply["n_tokens"] == [count for first in range(0, 24, 4) for count in spent(rule, traces(whole, first, 4))]
    assert service.stats().generated_tokens - before == sum(reply["n_tokens"]) < 0.8 * sum(whole["n_tokens"])
    assert service.stats().kv_used_tokens == 0
    for row, count in enumerate(reply["n_tokens"]):
        is_pruned = count < whole["n_tokens"][row]
        assert (reply["finish_reason"][row] == "pruned") == is_pruned
        assert reply["hit_cap"][row] == (is_pruned or whole["hit_cap"][row])
        assert reply["token_scores"][row] == pytest.approx(whole["token_scores"][row][:count], abs=1e-4)
        assert not (is_pruned and reply["best"][row // 4] == row % 4)
    assert "pruned" not in ask(service, FEW, **PRUNED | {"n": 1, "best_of": 4})["finish_reason"]


def test_rows_that_outrun_their_verdict_are_judged_the_same(service, http, monkeypatch):
    prompt = ask(service, FEW, **PRUNED)
    monkeypatch.setattr(service._engine, "prune", lambda request, rows: None)
    late = events(http.post("/predict", json={"inputs": FEW, "parameters": PRUNED, "stream": True}))[-1]
    assert sum(late["n_tokens"]) > sum(prompt["n_tokens"])
    for key in ("finish_reason", "hit_cap", "best"):
        assert late[key] == prompt[key]


@pytest.mark.parametrize("parameters", [SCORED, PRUNED])
def test_each_event_of_a_stream_has_its_tokens_score(http, parameters):
    body = {"inputs": FEW, "parameters": parameters | {"return_token_ids": True}, "stream": True}
    streamed = events(http.post("/predict", json=body))
    for row, scores in enumerate(streamed[-1]["token_scores"]):
        own = [event for event in streamed if event["index"] == row]
        assert [event["token_score"] for event in own] == scores
        assert [event["token"]["id"] for event in own] == streamed[-1]["token_ids"][row]


def test_openais_clients_see_a_pruned_row_as_incomplete(http):
    with Client(http.url) as client:
        native = client.generate(FEW, **PRUNED)
    ours = {name: PRUNED[name] for name in ("verifier", "token_scores", "prune", "prune_horizon")}
    asked = {"model": "any", "prompt": FEW, "n": 4, "temperature": 1, "max_tokens": 24, "seed": 5, "extra_body": ours}
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="none") as client:
        choices = client.completions.create(**asked).choices
        chunks = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert [each.pruned for each in choices] == [reason == "pruned" for reason in native.finish_reason]
    assert {each.finish_reason for each in choices if each.pruned} == {"length"}
    for row, expected in enumerate(native.token_scores):
        assert choices[row].token_scores == pytest.approx(expected, abs=1e-4)
        streamed = [score for each in chunks if each.index == row for score in each.token_scores]
        assert streamed == pytest.approx(expected, abs=1e-4)


def test_answer_mode_prunes_as_its_replay_does(service, live):
    policy = Policy(n=3, greedy=False, pruning=Pruning(horizon=6))
    save(service, "thrifty", replace(live, policy=policy))
    asked = {"mode": "answer", "verifier": "thrifty", "seed": 2}
    reply, unpruned = ask(service, FEW, **asked), ask(service, FEW, prune=False, **asked)
    assert sum(reply["tokens_spent"]) < sum(unpruned["tokens_spent"])
    assert "pruned" not in reply["finish_reason"]

    seeds = [[(seed + number * _DRAW_STRIDE) % 2**64 for seed in input_seeds(2, 6)] for number in range(3)]
    rounds = [ask(service, FEW, **SCORED | {"n": 1, "seed": each}) for each in seeds]
    episodes = []
    for question in range(6):
        own = [trace for each in rounds for trace in traces(each, question, 1)]
        forms = [Grader("contains").key(answer_of(each["generated"][question]), Question("")) for each in rounds]
        scores = [each.scores[-1] if each.finished else None for each in own]
        candidates = list(map(Candidate, forms, scores, [0] * 3, [each.length for each in own]))
        episodes.append(Episode(candidates, [False] * 3, traces=own))
    assert replay(policy, episodes).tokens.tolist() == reply["tokens_spent"]


def test_several_verifiers_score_as_each_does_alone(service, live):
    random, like = np.random.default_rng(0), ask(service, "Hi", mode="embed", position="mean")
    probes = {
        "topic": Verifier.from_linear(random.normal(size=(3, 64)), like=like, layer=1, classes=["a", "b", "c"]),
        "size": Verifier.from_linear(random.normal(size=64), 2, like=like, regression=True),
        "own": Verifier.from_linear(random.normal(size=64) / 9, like=like, layer=-2, running=True),
    }
    for name, probe in probes.items():
        save(service, name, probe)
    reply = ask(service, FEW, verifiers=[*probes, "live"], position="mean", layers=[1, 3], **DRAW)
    found, whole = reply["scores_by_verifier"], reply["hit_cap"].index(0)
    assert "score" not in reply
    assert found["live"] == pytest.approx(ask(service, FEW, **SCORED)["score"], abs=1e-4)
    assert found["own"] == pytest.approx(probes["own"].score(reply["hidden_by_layer"]["3"]), abs=1e-4)
    assert found["size"][whole] == pytest.approx(probes["size"].score(reply["hidden"])[whole], abs=1e-3)
    chances = probes["topic"].score(reply["hidden_by_layer"]["1"])[whole]
    assert found["topic"][whole] == pytest.approx(dict(zip("abc", chances, strict=True)), abs=1e-4)
    assert [each is None for each in found["topic"]] == list(map(bool, reply["hit_cap"]))
    assert "best" not in ask(service, "Hi", verifier="topic", **DRAW)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"prune": True}, "prune needs verifier"),
        ({"verifier": "live", "prune": True, "mode": "embed"}, "prune needs"),
        ({"verifier": "live", "prune_horizon": 3}, "prune_horizon needs"),
        ({"verifier": "plain", "token_scores": True}, r"parameters\.token_scores: plain has no running head"),
        ({"verifier": "uncalibrated", "prune": True}, "set prune_horizon"),
        ({"verifiers": ["live", "narrow"]}, r"parameters\.verifiers: narrow reads states of width 3"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(service, store, live, parameters, cause):
    save(service, "plain", replace(live, running=None))
    save(service, "uncalibrated", replace(live, pruning=None))
    save(service, "narrow", Verifier.from_linear([1, 2, 3], like=store))
    with pytest.raises(InvalidInput, match=cause):
        ask(service, "Hi", **parameters)
