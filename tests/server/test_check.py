"""Check mode, fallback and recording, through a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from lasttoken import Client, StateStore, Verifier, collect, train_verifier
from lasttoken.answer.guarantee import Cut, Guarantee
from lasttoken.answer.policy import Policy
from lasttoken.api.request import PredictRequest
from lasttoken.checking.reading import readings_of
from lasttoken.core.errors import Cancelled, InvalidInput
from lasttoken.core.strict import parse
from lasttoken.review.certificates import Certificates, Promises, Withdrawal
from lasttoken.review.traffic import Traffic
from lasttoken.service.results import Extras
from lasttoken.verifier.recipe import Recipe
from lasttoken.verifier.versions import Versions
from tests.server.serving import served, wait_until
from tests.support.models import END, save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, service_on
from tests.support.upstreams import STALL, completion, mock_upstream

OPENINGS = ["It is", "서울은", "Ça 👩‍👩‍👧 va", "e\u0301 东京 🇵🇪", "مرحبا"]
QUESTIONS = [f"Who is {number}?" for number in range(16)]


def example(number):
    """An answer is wrong where it says zzz."""
    opening, wrong = OPENINGS[number % 5], number % 2
    answer = f"{opening} {'zzz' if wrong else 'ok'} at {number % 7}."
    spans = [{"start": len(opening) + 1, "end": len(opening) + 4}] * wrong
    return {
        "question": f"Is {number} so?",
        "context": f"P{number}",
        "answer": answer,
        "label": 1 - wrong,
        "spans": spans,
    }


def asked(rows):
    return [{name: row[name] for name in ("question", "context")} for row in rows], [row["answer"] for row in rows]


@pytest.fixture(scope="module")
def mock():
    with mock_upstream(None) as mock:
        yield mock


@pytest.fixture(scope="module")
def service(tmp_path_factory, mock):
    folder = tmp_path_factory.mktemp("checking")
    model = save_tiny(folder / "model", "llama", eos_token_id=[END, *range(190, 250)])
    settings = {"data_dir": folder, "kernels": "torch", "upstream": [mock.entry("big")], "record_plain": True}
    with service_on(model, **settings) as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with served(service.settings, service) as http, Client(http.url) as client:
        client.url = http.url
        yield client


@pytest.fixture(scope="module")
def store(service, client):
    folder = service.settings.data_dir
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(example(number)) for number in range(200)))
    own = {"prompt_template": "{context} {question}", "mode": "check", "store_dtype": "float32"}
    collect(input_file=folder / "rows.jsonl", output=folder / "store", url=client.url, **own)
    train_verifier(store=folder / "store", name="grounded", data_dir=folder, num_epochs=1)
    halfway = Guarantee(questions=40, share=0.2, samples=1, cuts=[Cut(threshold=0.5, answered=20, right=20, bound=0.8)])
    trained = Verifier.load(folder / "verifiers" / "grounded")
    replace(trained, guarantee=halfway, familiarity=None).save(folder / "verifiers" / "grounded")
    return StateStore(folder / "store")


@pytest.fixture(scope="module")
def quiz(service):
    folder = service.settings.data_dir / "verifiers" / "quiz"
    quiz = replace(
        write_verifier(folder, ask(service, "Hi", mode="embed")),
        recipe=Recipe(prompt_template="Q: {question}", chat=False, n=3, max_new_tokens=4, grading="contains"),
        trained_on="generated answers",
        policy=Policy(n=3),
    )
    quiz.save(folder)
    confidences = ask(service, QUESTIONS, mode="answer", verifier="quiz", seed=0)["confidence"]
    cut = Cut(threshold=np.median([each for each in confidences if each]), answered=40, right=36, bound=0.81)
    quiz = replace(quiz, guarantee=Guarantee(questions=100, share=0.2, samples=3, cuts=[cut]))
    quiz.save(folder)
    return quiz


def test_what_is_served_is_what_was_collected_and_spans_count_characters(service, client, store, monkeypatch):
    monkeypatch.setattr("lasttoken.service.deciding.CHECKED_AT_ONCE", 200_000)
    rows = list(map(example, range(20)))
    result = client.check(*asked(rows), "grounded", 0.7)
    verifier = Verifier.load(service.settings.data_dir / "verifiers" / "grounded")
    stored = [verifier.checked(reading) for reading in readings_of(store, range(20))]
    assert result.score == pytest.approx([candidate.score for candidate, _ in stored], abs=1e-3)
    found = [[{name: span[name] for name in ("start", "end")} for span in spans] for spans in result.spans]
    assert found == [row["spans"] for row in rows]
    assert result.accepted == [row["label"] for row in rows]
    assert [reason is None for reason in result.reason] == list(map(bool, result.accepted))
    assert result.generated is result.answer is None


def test_each_token_ends_at_the_end_of_a_character(service):
    reply = ask(service, ["Hi"] * 2, mode="embed", answers=["a é😀", ""], position="all")
    assert reply["token_ends"] == [[1, 2, 3, 3, 4, 4, 4, 4, 4], [0]]


@pytest.mark.parametrize(
    ("changes", "context", "cause"),
    [
        ({}, "x" * 300, r"inputs\[0\]: with its answer it has 3\d\d tokens, and 256 can be read; nothing is cut"),
        ({"max_length": 20}, "P", "nothing is cut"),
        ({"truncate": 20}, "P", "nothing is cut"),
        ({"chat": False}, "P", "parameters.chat"),
        ({"answers": [[5, 6]]}, "P", "as text"),
        ({"answers": ["a", "b"]}, "P", "2 given for 1"),
        ({"answers": None}, "P", "needs answers"),
        ({"fallback": "big"}, "P", 'fallback needs "mode": "answer"'),
        ({"mode": "answer", "answers": None, "accuracy": 0.7}, "P", "trained to check answers"),
    ],
)
def test_what_cannot_be_checked_is_refused(client, store, changes, context, cause):
    parameters = {"mode": "check", "verifier": "grounded", "answers": ["ok"]} | changes
    with pytest.raises(InvalidInput, match=cause):
        client.post("/predict", {"inputs": [{"question": "Who?", "context": context}], "parameters": parameters})


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        ("It is ok at 1.", None),
        ("It is zzz at 1.", "unsure"),
        (completion("It is", "length"), "cut_off"),
        ("", "declined"),
    ],
)
def test_an_upstreams_answer_is_checked_as_a_supplied_one(service, store, mock, written, reason):
    mock.respond = lambda body: written
    parameters = {"mode": "check", "verifier": "grounded", "answers": [""], "accuracy": 0.5}
    request = parse(PredictRequest, {"inputs": {"question": "Is 8 so?", "context": "P8"}, "parameters": parameters})
    call = service.submit(request, Extras(checked_upstream="big"))
    ruling = call.rows()[0].decision
    call.release()
    assert (ruling.answer, ruling.reason, ruling.answered_by) == (None if reason else written, reason, "big")
    assert mock.requests[-1]["messages"] == [{"role": "user", "content": "P8 Is 8 so?"}]


def test_only_abstentions_go_to_the_fallback(client, quiz, mock):
    mock.respond = lambda body: f"<think>Hm.</think> {body['messages'][0]['content']}!"
    mock.requests.clear()
    alone, helped = (client.answer(QUESTIONS, "quiz", 0.8, seed=0, fallback=name) for name in (None, "big"))
    assert 0 < alone.answer.count(None) == len(mock.requests) < 16
    assert helped.answer == [own or f"Q: {each}!" for own, each in zip(alone.answer, QUESTIONS, strict=True)]
    assert helped.answered_by == ["local" if own else "big" for own in alone.answer]
    assert (helped.reason, helped.warning) == ([None] * 16, None)


@pytest.mark.parametrize("written", [(400, {}, b"no"), "", completion("It is", "length")])
def test_a_fallback_that_fails_leaves_the_abstention(client, quiz, mock, written):
    mock.respond = lambda body: written
    alone, helped = (client.answer(QUESTIONS, "quiz", 0.8, seed=0, fallback=name) for name in (None, "big"))
    assert (helped.answer, helped.reason, helped.answered_by) == (alone.answer, alone.reason, ["local"] * 16)
    assert helped.warning.count("The upstream big") == 1


def test_a_caller_who_leaves_frees_the_fallback_for_others(service, client, quiz, mock):
    mock.respond = lambda body: STALL
    mock.requests.clear()
    parameters = {"mode": "answer", "verifier": "quiz", "accuracy": 0.8, "seed": 0, "fallback": "big"}
    call = service.submit(parse(PredictRequest, {"inputs": QUESTIONS * 3, "parameters": parameters}))
    wait_until(lambda: len(mock.requests) == service.settings.upstream_concurrency)
    call.release()
    with pytest.raises(Cancelled):
        call.rows()
    mock.respond = lambda body: "Lima"
    assert None not in client.answer(QUESTIONS, "quiz", 0.8, seed=0, fallback="big").answer


def test_each_decision_and_plain_answer_is_recorded_under_its_id(service, client, quiz):
    traffic = Traffic(service.settings.data_dir)
    decided = client.answer(QUESTIONS, "quiz", 0.8, seed=0)
    wrapped = client.answer([f"Q: {QUESTIONS[0]}"], "quiz", 0.8, seed=0)
    plain = client.generate("Hello", max_new_tokens=2, logit_bias={END: 100})
    wait_until(
        lambda: (
            plain.answer_id[0] in {each.answer_id for each in [*traffic.recorded()]}
            if traffic.describe()["answers"]
            else False
        )
    )
    for at, kept in enumerate(map(traffic.details, decided.answer_id)):
        assert (kept["input"], kept["reason"], kept["version"]) == (QUESTIONS[at], decided.reason[at], 1)
        assert len(kept["candidates"]) == len(kept["states"]["4"]) == decided.samples[at]
        assert decided.hidden[at].tolist() in kept["states"]["4"]
    assert traffic.details(plain.answer_id[0])["input"] == "Hello"
    assert traffic.details(wrapped.answer_id[0])["input"] == {"question": QUESTIONS[0]}


def test_a_withdrawn_level_abstains_and_a_lower_one_does_not(service, client, quiz):
    folder = service.settings.data_dir / "verifiers"
    quiz.save(folder / "fallen")
    Certificates(folder).save(
        "fallen", quiz, Promises(withdrawn=[Withdrawal(accuracy=0.8, audit=0, time=1, changed=1)])
    )
    result = client.answer(QUESTIONS, "fallen", 0.8, seed=0)
    assert (result.answer, result.reason) == ([None] * 16, ["withdrawn"] * 16)
    assert any(client.answer(QUESTIONS, "fallen", 0.7, seed=0).answer)


def test_no_request_fails_while_the_live_version_changes(service, client, quiz):
    versions = Versions(service.settings.data_dir / "verifiers" / "moving")
    for verifier in (quiz, replace(quiz, policy=Policy(n=1))):
        versions.promote(versions.add(verifier, {}))
    seen = set()
    with ThreadPoolExecutor(2) as pool:
        for turn in range(8):
            asking = [pool.submit(client.answer, QUESTIONS[:4], "moving", 0.8, seed=0) for _ in range(3)]
            versions.promote(1 + turn % 2)
            seen |= {max(each.result().samples) > 1 for each in asking}
    assert seen == {False, True}
