"""Answer mode and recipes, through a real server, on a tiny model whose answers are short and often cut off."""

import json
from dataclasses import replace

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

from lasttoken import Client
from lasttoken.answer.guarantee import Cut, Guarantee
from lasttoken.answer.policy import Line, Policy
from lasttoken.api.request import PredictRequest
from lasttoken.cli import app as commands
from lasttoken.core.errors import Cancelled, InvalidInput
from lasttoken.core.strict import parse
from lasttoken.verifier.heads import Familiarity
from lasttoken.verifier.recipe import Recipe
from lasttoken.verifier.verifier import WEIGHTS
from tests.server.serving import served, wait_until
from tests.support.models import END, save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, service_on

RECIPE = Recipe(prompt_template="Q: {question}\nA:", chat=False, n=4, max_new_tokens=3, temperature=0.8, stop=["\n"])
ASKED = {"chat": False, "max_new_tokens": 3, "stop": "\n", "verifier": "quiz"}
QUESTIONS = [f"{word} {number}?" for word in ("Who is", "Where was", "x") for number in range(8)]
PROMPTS = [f"Q: {question}\nA:" for question in QUESTIONS]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    model = save_tiny(folder / "model", "llama", eos_token_id=[END, *range(190, 250)])
    with service_on(model, data_dir=folder, compiled=False) as service:
        yield service


@pytest.fixture(scope="module")
def http(service):
    with served(service.settings, service) as http:
        yield http


@pytest.fixture(scope="module")
def quiz(service):
    """It promises 0.8 from a middling score on. `plain` has no recipe, and nothing is familiar to `strange`."""
    folder = service.settings.data_dir / "verifiers"
    plain = write_verifier(folder / "plain", ask(service, "Hi", mode="embed"))
    scores = ask(service, PROMPTS, **ASKED | {"verifier": "plain", "n": 4, "temperature": 0.8, "seed": 0})["score"]
    cut = Cut(threshold=np.quantile([each for each in scores if each], 0.6), answered=40, right=36, bound=0.81)
    axis = np.eye(plain.head.mean.size, 1)
    quiz = replace(
        plain,
        recipe=RECIPE,
        trained_on="generated answers",
        familiarity=Familiarity(axis, np.ones(2), np.array([1e9])),
        policy=Policy(n=4),
        promise=plain.head,
        guarantee=Guarantee(questions=100, share=0.2, samples=3, cuts=[cut]),
    )
    # Samples again only where the prompt's own state is promising.
    by_promise = Policy(n=4, rescue=Line(weights=[0] * 7 + [1e6], bias=0), price=1e-3)
    variants = {
        "quiz": quiz,
        "strange": replace(quiz, familiarity=Familiarity(axis, np.ones(2), np.zeros(1))),
        "hopeful": replace(quiz, policy=by_promise),
        "hopeless": replace(quiz, policy=by_promise, promise=replace(plain.head, weight=-plain.head.weight)),
        "chatty": replace(quiz, recipe=RECIPE.model_copy(update={"chat": None, "system_prompt": "Be brief."})),
    }
    for name, verifier in variants.items():
        (folder / name).mkdir()
        (folder / name / WEIGHTS).write_bytes(verifier.to_bytes())
    return quiz


@pytest.fixture(scope="module")
def client(http, quiz):
    with Client(http.url) as client:
        yield client


def test_the_first_candidate_is_the_greedy_answer_under_the_recipe(client):
    greedy, result = client.generate(PROMPTS, **ASKED), client.answer(QUESTIONS, "quiz", n=1)
    assert result.generated == greedy.generated
    assert np.abs(result.hidden - greedy.hidden).max() < 1e-4
    assert result.score == pytest.approx(greedy.score, abs=1e-5)
    assert (result.samples, result.tokens_spent) == ([1] * 24, greedy.n_tokens.tolist())
    assert result.answer == [
        None if cut else text.strip() for text, cut in zip(greedy.generated, greedy.hit_cap, strict=True)
    ]
    assert result.warning is greedy.warning is None


def test_the_row_is_the_best_candidate_and_only_cut_off_ones_abstain(client, quiz, service):
    before = service.stats().generated_tokens
    result = client.answer(QUESTIONS, "quiz", seed=1, return_token_ids=True, layers=[1])
    wait_until(lambda: service.stats().generated_tokens - before == sum(result.tokens_spent), 5)
    assert [answer is None for answer in result.answer] == result.hit_cap.tolist()
    assert result.hit_cap.sum() < client.generate(PROMPTS, **ASKED).hit_cap.sum()
    again = client.embed([[*a, *b] for a, b in zip(result.prompt_token_ids, result.token_ids, strict=True)], layers=[1])
    assert np.abs(result.hidden_by_layer[1] - again.hidden_by_layer[1]).max() < 1e-4
    scores = [each for each in result.score if each is not None]
    assert scores == pytest.approx(quiz.score(again.hidden)[~result.hit_cap], abs=1e-4)


def test_an_accuracy_withholds_what_is_below_its_threshold_or_unfamiliar(client, quiz):
    free, held = (client.answer(QUESTIONS, "quiz", accuracy, seed=1) for accuracy in (None, 0.8))
    passes = [(each or 0) >= quiz.guarantee.cuts[0].threshold for each in free.confidence]
    assert 0 < sum(passes) < (~free.hit_cap).sum()
    assert held.answer == [answer if passed else None for answer, passed in zip(free.answer, passes, strict=True)]
    assert (held.generated, held.unfamiliar, held.warning) == (free.generated, [0] * 24, None)
    strange = client.answer(QUESTIONS, "strange", 0.8, seed=1)
    assert (strange.answer, strange.unfamiliar) == ([None] * 24, [1] * 24)
    assert client.answer(QUESTIONS, "strange", seed=1).answer == free.answer


def test_the_prompts_own_state_decides_whether_to_go_on(client, quiz):
    greedy = client.generate(PROMPTS, **ASKED, return_prompt_state=True)
    promising, ended = quiz.promise.logits(greedy.prompt_hidden) > 0, ~greedy.hit_cap
    for name, goes_on in (("hopeful", promising), ("hopeless", ~promising)):
        samples = np.array(client.answer(QUESTIONS, name, seed=1, final_norm=False).samples)
        assert (samples[ended] > 1).tolist() == goes_on[ended].tolist() != []


def test_a_seeded_answer_is_the_same_in_parts_and_from_the_handler(http, client, service):
    whole = client.answer(QUESTIONS, "quiz", seed=5)
    with Client(http.url, rows_per_part=5, progress=False) as in_parts:
        assert in_parts.answer(QUESTIONS, "quiz", seed=5).generated == whole.generated
    one = service.predict(
        {"inputs": QUESTIONS[0], "parameters": {"mode": "answer", "verifier": "strange", "seed": 5, "accuracy": 0.8}}
    )
    assert (one["generated"], one["answer"], one["generated_text"]) == (whole.generated[:1], [None], "")


def test_a_system_prompt_and_chat_are_part_of_the_recipe(client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPTS[0]}]
    by_hand = client.generate(messages, verifier="chatty", max_new_tokens=3, stop="\n", return_token_ids=True)
    result = client.answer(QUESTIONS[0], "chatty", return_token_ids=True)
    assert result.prompt_token_ids == by_hand.prompt_token_ids
    assert result.warning is by_hand.warning is None
    assert client.answer([messages[0], {"role": "user", "content": QUESTIONS[0]}], "chatty").warning is None
    assert "system_prompt is unset" in client.generate(PROMPTS[0], verifier="chatty", max_new_tokens=3).warning


@pytest.mark.parametrize(
    ("inputs", "changes", "named"),
    [
        ([PROMPTS[0], QUESTIONS[0]], {}, "an input is not inside the prompt_template"),
        (PROMPTS[0], {"chat": None}, "chat is true, and the recipe's is false"),
        ([{"role": "user", "content": PROMPTS[0]}], {}, "chat is true"),
        (PROMPTS[0], {"stop": None}, 'stop is unset, and the recipe\'s is ["\\n"]'),
        (PROMPTS[0], {"max_new_tokens": 9}, "max_new_tokens is 9, and the recipe's is 3"),
        (PROMPTS[0], {"temperature": 1.5}, "temperature is 1.5, and the recipe's is 0.8"),
        (PROMPTS[0], {"frequency_penalty": -1}, "frequency_penalty is -1.0, and the recipe's is unset"),
        (PROMPTS[0], {"mode": "embed"}, "it was trained on generated answers, and these are texts"),
    ],
)
def test_a_warning_names_each_departure_and_no_other(client, inputs, changes, named):
    warning = client.predict({"inputs": inputs, "parameters": ASKED | changes})["warning"]
    assert named in warning
    assert ";" not in warning


def test_what_changes_no_score_gets_no_warning(client):
    ids = client.generate(PROMPTS[0], **ASKED, return_token_ids=True).prompt_token_ids
    assert client.generate(ids, **ASKED, n=2, temperature=0.8, top_p=1, top_k=-1, layers=[1]).warning is None
    assert client.embed(PROMPTS[0], answers="Lima", chat=False, verifier="quiz").warning is None
    plain = client.generate("Hi", verifier="plain", max_new_tokens=2)
    assert plain.warning is plain.unfamiliar is None


def test_answer_mode_says_when_the_guarantee_does_not_hold(client):
    assert "guaranteed only at n 4" in client.answer("Who?", "quiz", 0.8, n=2).warning
    cut = client.answer("Who?", "quiz", 0.8, max_new_tokens=0)
    assert (cut.answer, cut.samples) == ([None], [4])
    assert "max_new_tokens" in cut.warning
    assert "guaranteed only under the recipe" in cut.warning
    assert "takes bare questions" in client.answer(PROMPTS[0], "quiz").warning


@pytest.mark.parametrize(
    ("inputs", "changes", "cause"),
    [
        ("Who?", {"accuracy": 0.85}, r"accuracy: 0.85 cannot be promised.* at most 0.81\. About [\d,]+ more questions"),
        ("Who?", {"accuracy": 1}, "No number of questions"),
        ("Who?", {"accuracy": 80}, "accuracy: Input should be less than or equal to 1"),
        ("Who?", {"verifier": None}, "needs a verifier"),
        ("Who?", {"verifier": "plain"}, "plain has no recipe.*train it again"),
        ("Who?", {"mode": "generate", "accuracy": 0.8}, 'accuracy needs "mode": "answer"'),
        ("Who?", {"best_of": 2}, "not best_of"),
        ("Who?", {"n": 10**6}, "max_n"),
        ("Who?", {"seed": [1, 2]}, "seed: 2 given for 1 inputs"),
        (["Who?", " "], {}, r"inputs\[1\]: the question is empty"),
        ([[5, 6]], {}, "not token ids"),
        (["Who?", "x" * 10**5], {}, r"inputs\[1\]: .*no room"),
    ],
)
def test_bad_requests_are_refused_by_cause(client, inputs, changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.post("/predict", {"inputs": inputs, "parameters": {"mode": "answer", "verifier": "quiz"} | changes})


def test_a_cancelled_request_draws_no_further_round(service, quiz):
    body = {"inputs": QUESTIONS, "parameters": {"mode": "answer", "verifier": "quiz", "n": 200}}
    call = service.submit(parse(PredictRequest, body))
    wait_until(lambda: call.generated_tokens > 24 * 3)
    call.cancel()
    with pytest.raises(Cancelled):
        call.rows()
    wait_until(lambda: service.stats().open_requests == 0)


def test_verifiers_are_described_and_a_damaged_one_is_an_error(http, quiz, service):
    broken = service.settings.data_dir / "verifiers" / "broken"
    broken.mkdir()
    (broken / WEIGHTS).write_bytes(quiz.to_bytes()[:-8] + bytes(8))
    listed = {each["name"]: each for each in http.get("/verifiers").json()["verifiers"]}
    assert listed["quiz"] == http.get("/verifiers/quiz").json()
    assert listed["quiz"]["recipe"]["prompt_template"] == RECIPE.prompt_template
    assert {"accuracy": 0.8, "coverage": 0.4, "samples": 3} in listed["quiz"]["accuracies"]
    assert (listed["plain"]["recipe"], listed["plain"]["accuracies"]) == (None, [])
    scored = http.post("/predict", json={"inputs": "Hi", "parameters": {"verifier": "broken"}})
    for error in (listed["broken"], http.get("/verifiers/broken").json(), scored.json()):
        assert "damaged" in error["error"]
    assert http.get("/verifiers/absent").status_code == 404


def test_verifiers_need_the_inference_key(service):
    settings = type(service.settings)(**service.settings.model_dump() | {"api_key": "key"})
    with served(settings, service) as http:
        assert [http.get(path).status_code for path in ("/verifiers", "/verifiers/quiz")] == [401, 401]
        assert http.get("/verifiers", headers={"Authorization": "Bearer key"}).status_code == 200


def test_the_command_answers_a_file_in_order(http, client, tmp_path, monkeypatch):
    monkeypatch.setattr("lasttoken.cli.answer.QUESTIONS_PER_REQUEST", 5)
    expected = client.answer(QUESTIONS, "quiz", 0.8, seed=0).answer
    (tmp_path / "q.csv").write_text(
        "ID;Question\r\n" + "".join(f"q{at};{each}\r\n" for at, each in enumerate(QUESTIONS))
    )
    (tmp_path / "q.txt").write_text("\n\n".join(QUESTIONS))
    flags = ["--verifier", "quiz", "--accuracy", "0.8", "--url", http.url]
    for name in ("q.txt", "q.csv"):
        run = CliRunner().invoke(commands, ["answer", str(tmp_path / name), *flags], catch_exceptions=False)
        lines = list(map(json.loads, run.stdout.splitlines()))
        assert [(each["question"], each["answer"]) for each in lines] == list(zip(QUESTIONS, expected, strict=True))
        assert f"Answered {24 - expected.count(None)} of 24" in run.stderr
    assert lines[7]["id"] == "q7"
    (tmp_path / "q.txt").write_text("Who?\n" * 7 + "x" * 10**5)
    with pytest.raises(InvalidInput, match=r"q\.txt, line 8: .*no room"):
        CliRunner().invoke(commands, ["answer", str(tmp_path / "q.txt"), *flags], catch_exceptions=False)


def test_an_openai_application_gains_it_by_its_model_name(http, client):
    app = openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0)
    native = client.answer(QUESTIONS, "quiz", 0.8, seed=[7] * 24)
    habits = {"model": "answer:quiz@0.8", "seed": 7, "temperature": 1.3, "max_tokens": 500}
    history = [{"role": "system", "content": "Be kind."}]
    for at in (native.answer.index(None), next(at for at, each in enumerate(native.answer) if each)):
        answer, refusal = native.answer[at], None if native.answer[at] else "I don't know."
        history.append({"role": "user", "content": QUESTIONS[at]})
        reply = app.chat.completions.create(messages=history, **habits)
        assert (reply.choices[0].message.content, reply.choices[0].message.refusal) == (answer, refusal)
        assert (reply.model, reply.usage.completion_tokens) == (habits["model"], native.tokens_spent[at])
        assert "temperature had no effect" in reply.warning
        assert "left out earlier messages" in reply.warning
        (chunk,) = app.chat.completions.create(messages=history, stream=True, **habits)
        assert (chunk.choices[0].delta.content, chunk.choices[0].delta.refusal) == (answer, refusal)
        choice = app.completions.create(prompt=QUESTIONS[at], **habits).choices[0]
        assert (choice.text, choice.refusal, choice.samples) == (answer or "", refusal, native.samples[at])
        history.append(reply.choices[0].message)

    assert {"answer:quiz", "answer:quiz@0.8"} < {each.id for each in app.models.list()}
    assert app.models.retrieve("answer:quiz@0.8").id == "answer:quiz@0.8"
    for changes, cause in [
        ({"model": "answer:quiz@high"}, "no accuracy"),
        ({"model": "answer:quiz@0.99"}, "at most 0.81"),
        ({"model": "answer:absent"}, "No verifier is named"),
        ({"n": 2}, "n: not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format: not supported"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause):
            app.chat.completions.create(messages=history[:2], **habits | changes)
