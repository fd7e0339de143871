"""Answer mode and recipes, through a real server, on a tiny model whose answers are short and often cut off."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from lasttoken import Client
from lasttoken.answer.guarantee import Cut, Guarantee
from lasttoken.answer.lines import Line
from lasttoken.answer.policy import Policy
from lasttoken.api.options import Conditions
from lasttoken.api.request import PredictRequest
from lasttoken.core.errors import Cancelled, InvalidInput
from lasttoken.core.strict import parse
from lasttoken.service import run
from lasttoken.verifier.heads import Familiarity
from lasttoken.verifier.recipe import Recipe
from lasttoken.verifier.verifier import WEIGHTS
from tests.server.serving import served, wait_until
from tests.support.models import END, save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, service_on

RECIPE = Recipe(
    grading="contains",
    prompt_template="Q: {question}\nA:",
    chat=False,
    n=4,
    max_new_tokens=3,
    temperature=0.8,
    stop=["\n"],
)
ASKED = {"chat": False, "max_new_tokens": 3, "stop": "\n", "verifier": "quiz"}
QUESTIONS = [f"{word} {number}?" for word in ("Who is", "Where was", "x") for number in range(8)]
PROMPTS = [f"Q: {question}\nA:" for question in QUESTIONS]
SYSTEM = {"role": "system", "content": "Be kind."}
READING = {"prompt_template": "{Context}\nQ: {Question}\nA:", "from_rows": ["context"]}
DEPARTING = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "frequency_penalty", "presence_penalty"), 0.5),
    **dict.fromkeys(("n", "top_k", "min_tokens", "repetition_penalty", "truncate", "prune_horizon"), 2),
    **dict.fromkeys(("chat", "enable_thinking", "ignore_eos", "do_sample", "prune", "continue_final_message"), True),
    **dict.fromkeys(("add_special_tokens", "add_generation_prompt"), False),
    "logit_bias": {5: 1},
    "stop": ".",
    "stop_token_ids": [5],
    "response_format": {"type": "json_object"},
    "chat_template_kwargs": {"tone": "dry"},
    "tools": [{"function": {"name": "look"}}],
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    model = save_tiny(folder / "model", "llama", eos_token_id=[END, *range(190, 250)])
    with service_on(model, data_dir=folder, kernels="torch") as service:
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
    by_promise = Policy(n=4, rescue=Line(weights={"promise": 1e6}), right=Line(weights={"score": 1}), price=1e-3)
    variants = {
        "quiz": quiz,
        "strange": replace(quiz, familiarity=Familiarity(axis, np.ones(2), np.zeros(1))),
        "hopeful": replace(quiz, policy=by_promise),
        "hopeless": replace(quiz, policy=by_promise, promise=replace(plain.head, weight=-plain.head.weight)),
        "chatty": replace(quiz, recipe=RECIPE.model_copy(update={"chat": None, "system_prompt": "Be brief."})),
        "talking": replace(quiz, recipe=RECIPE.model_copy(update={"chat": None, "from_rows": ["system", "messages"]})),
        "reading": replace(quiz, recipe=RECIPE.model_copy(update=READING)),
        "coarse": replace(quiz, dtype="bfloat16"),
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
        None if cut else text.strip() or None for text, cut in zip(greedy.generated, greedy.hit_cap, strict=True)
    ]
    assert result.warning is greedy.warning is None


def test_the_row_is_the_best_candidate_and_only_cut_off_ones_abstain(client, quiz, service):
    before = service.stats().generated_tokens
    result = client.answer(QUESTIONS, "quiz", seed=1, return_token_ids=True, layers=[1])
    wait_until(lambda: service.stats().generated_tokens - before == sum(result.tokens_spent), 5)
    assert [reason == "cut_off" for reason in result.reason] == result.hit_cap.tolist()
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


@pytest.mark.parametrize("name", ["quiz", "chatty"])
def test_a_recipe_fills_what_a_scored_request_leaves_unset(client, name):
    bare, wrapped = (client.generate(each, verifier=name, return_token_ids=True) for each in (QUESTIONS, PROMPTS))
    decided = client.answer(QUESTIONS, name, n=1, return_token_ids=True)
    assert bare.prompt_token_ids == wrapped.prompt_token_ids == decided.prompt_token_ids
    assert bare.generated == decided.generated
    assert bare.score == pytest.approx(decided.score, abs=1e-4)
    assert bare.warning is wrapped.warning is None


@pytest.mark.parametrize(
    ("inputs", "changes", "named", "is_scored"),
    [
        ([[5, 6, 7]], {}, "an input is not inside the prompt_template", False),
        (PROMPTS[0], {"chat": True}, "chat is true, and the recipe's is false", False),
        ([SYSTEM, {"role": "user", "content": "Who?"}], {}, "chat is true", False),
        (PROMPTS[0], {"stop": []}, 'stop is unset, and the recipe\'s is ["\\n"]', False),
        (PROMPTS[0], {"add_special_tokens": False}, "add_special_tokens is false", False),
        (PROMPTS[0], {"mode": "embed"}, "it was trained on generated answers, and these are texts", False),
        (PROMPTS[0], {"max_new_tokens": 9}, "max_new_tokens is 9, and the recipe's is 3", True),
        (PROMPTS[0], {"temperature": 1.5}, "temperature is 1.5, and the recipe's is 0.8", True),
        (PROMPTS[0], {"frequency_penalty": -1}, "frequency_penalty is -1.0, and the recipe's is unset", True),
        (PROMPTS[0], {"mode": "embed", "answers": ["Lima"]}, "only this model's own answers", True),
    ],
)
def test_a_departure_is_named_and_one_that_changes_the_states_gets_no_score(client, inputs, changes, named, is_scored):
    ending = {} if "mode" in changes else {"logit_bias": {END: 100}}
    reply = client.predict({"inputs": inputs, "parameters": ASKED | changes | ending})
    assert named in reply["warning"]
    assert (reply["score"] != [None], reply["best"] != [None]) == (is_scored, is_scored)


def test_nothing_is_picked_by_a_score_that_cannot_be_given(client):
    with pytest.raises(InvalidInput, match=r"best_of: needs scores.*chat is true"):
        client.generate("Who?", verifier="quiz", chat=True, best_of=2)


def test_what_changes_no_score_gets_no_warning(client):
    ids = client.generate(PROMPTS[0], **ASKED, return_token_ids=True).prompt_token_ids
    assert client.generate(ids, **ASKED, n=2, temperature=0.8, top_p=1, top_k=-1, layers=[1]).warning is None
    assert client.embed(QUESTIONS[0], answers=[[7, END]], verifier="quiz").warning is None
    plain = client.generate("Hi", verifier="plain", max_new_tokens=2)
    assert plain.warning is plain.unfamiliar is None


def test_with_an_accuracy_every_option_that_shapes_an_answer_is_refused_by_name(client):
    assert DEPARTING.keys() == Conditions.model_fields.keys() - {"max_new_tokens", "max_length"}
    for name, value in DEPARTING.items():
        named = {"do_sample": "temperature", "prune_horizon": "prune"}.get(name, name)
        more = {"prune": True} if name == "prune_horizon" else {}
        with pytest.raises(InvalidInput, match=rf"^parameters\.{named}: .*only under the recipe"):
            client.answer("Who?", "quiz", 0.8, **{name: value}, **more)


def test_the_recipes_own_values_are_no_departure(client):
    spelt = {"n": 4, "temperature": 0.8, "top_p": 1, "top_k": -1, "stop": "\n", "chat": False, "prune": False}
    plain = client.answer(QUESTIONS, "quiz", 0.8, seed=1)
    for same in (
        client.answer(QUESTIONS, "quiz", 0.8, seed=1, max_new_tokens=500, add_generation_prompt=True, **spelt),
        client.answer(PROMPTS, "quiz", 0.8, seed=1),
        client.answer([{"Question": each} for each in QUESTIONS], "quiz", 0.8, seed=1),
        client.answer([[{"role": "user", "content": each}] for each in QUESTIONS], "quiz", 0.8, seed=1),
    ):
        assert (same.answer, same.reason, same.warning) == (plain.answer, plain.reason, None)


def test_with_no_accuracy_another_draw_is_served_and_another_prompt_is_not(client):
    assert "top_k is 2, and the recipe's is unset" in client.answer("Who?", "quiz", top_k=2).warning
    with pytest.raises(InvalidInput, match=r"parameters\.chat"):
        client.answer("Who?", "quiz", chat=True)


def test_a_lower_cap_cuts_the_text_after_the_decision(client):
    whole, cut = (client.answer(QUESTIONS, "quiz", 0.8, seed=1, **cap) for cap in ({}, {"max_new_tokens": 1}))
    assert (cut.samples, cut.generated) == (whole.samples, whole.generated)
    assert cut.confidence == pytest.approx(whole.confidence, abs=1e-4)
    changed = [at for at in range(24) if cut.answer[at] != whole.answer[at]]
    assert changed
    for at in changed:
        assert whole.answer[at].startswith(cut.answer[at] or "")
        assert cut.hit_cap[at] if cut.answer[at] else cut.reason[at] == "cut_off"


def test_fields_and_conversations_are_rendered_as_the_recipe_says(client, service):
    def prompt(asked, name):
        return service.text.decode(client.answer(asked, name, 0.8, return_token_ids=True).prompt_token_ids[0])

    filled = "A {cat} sat.\nQ: Who?\nA:"
    assert prompt({"question": "Who?", "context": "A {cat} sat."}, "reading").endswith(filled)
    assert prompt(filled, "reading") == prompt([{"question": "Who?", "CONTEXT": "A {cat} sat."}], "reading")
    turns = [SYSTEM, {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    by_hand = service.text.render([*turns, {"role": "user", "content": "Q: Who?\nA:"}], True)
    assert prompt([*turns, {"role": "user", "content": "Who?"}], "talking") == by_hand


@pytest.mark.parametrize("asked", ["Where?\nA. Rome\nB. Paris", {"question": "Where?", "choices": ["Rome", "Paris"]}])
def test_a_choice_is_one_vote_however_it_is_written(service, quiz, monkeypatch, asked):
    texts, read = iter(["Rome", "B", "B. Paris", "The answer is B"]), run.read_row

    def written(*given):
        row = replace(read(*given), text=next(texts), finish_reason="eos_token", answer_start=0)
        return replace(row, score=0.9 if row.text == "Rome" else 0.4)

    monkeypatch.setattr(run, "read_row", written)
    choosing = replace(quiz, recipe=RECIPE.model_copy(update={"from_rows": ["choices"]}))
    choosing.save(service.settings.data_dir / "verifiers" / "choosing")
    assert ask(service, asked, mode="answer", verifier="choosing")["answer"] == ["B"]


def test_an_accuracy_is_neither_offered_nor_served_in_another_precision(http, client):
    assert http.get("/verifiers/coarse").json()["accuracies"] == []
    with pytest.raises(InvalidInput, match=r"accuracy: .*bfloat16 states.*--dtype bfloat16"):
        client.answer("Who?", "coarse", 0.8)
    assert "bfloat16" in client.answer("Who?", "coarse").warning


@pytest.mark.parametrize("folder_name", [None, "repository"])
def test_auto_is_the_precision_of_the_models_verifiers(service, quiz, tmp_path, folder_name):
    replace(quiz, dtype="float16").save(tmp_path / "verifiers" / "quiz")
    replace(quiz, model="another", fingerprint="0" * 16).save(tmp_path / "verifiers" / "other")
    model = shutil.copytree(service.settings.model, tmp_path / folder_name) if folder_name else service.settings.model
    with service_on(str(model), data_dir=tmp_path, dtype="auto", kernels="torch") as own:
        assert own.info()["dtype"] == "float16"


def test_a_question_goes_on_while_another_still_writes(service, quiz, monkeypatch):
    submit, late, requests = service._engine.submit, [], []

    def holding_back_the_first_row(request, listener):
        def listen(events):
            late.extend(partial(listener, [each]) for each in events if each.row == 0)
            listener([each for each in events if each.row != 0])

        requests.append(request)
        submit(request, listen if len(requests) == 1 else listener)

    expected = ask(service, QUESTIONS, mode="answer", verifier="quiz", seed=1)
    monkeypatch.setattr(service._engine, "submit", holding_back_the_first_row)
    body = {"inputs": QUESTIONS, "parameters": {"mode": "answer", "verifier": "quiz", "seed": 1}}
    call = service.submit(parse(PredictRequest, body))
    wait_until(lambda: call.generated_tokens == sum(expected["tokens_spent"][1:]))
    for hear in late:
        hear()
    assert call.reply()["answer"] == expected["answer"]
    call.release()


@pytest.mark.parametrize(
    ("inputs", "changes", "cause"),
    [
        ("Who?", {"accuracy": 0.85}, r"accuracy: 0.85 cannot be promised.* at most 0.81\. About [\d,]+ more questions"),
        ("Who?", {"accuracy": 1}, "No number of questions"),
        ("Who?", {"accuracy": 80}, "accuracy: Input should be less than or equal to 1"),
        ("Who?", {"verifier": None}, "needs a verifier"),
        ("Who?", {"verifier": "plain"}, "has no recipe.*train it again"),
        ("Who?", {"mode": "generate", "accuracy": 0.8}, 'accuracy needs "mode": "answer"'),
        ("Who?", {"best_of": 2}, 'best_of needs "mode": "generate"'),
        ("Who?", {"n": 10**6}, "max_n"),
        ("Who?", {"seed": [1, 2]}, "seed: 2 given for 1 inputs"),
        (["Who?", " "], {}, r"inputs\[1\]: the question is empty"),
        ([[5, 6]], {}, "not token ids"),
        ([SYSTEM, {"role": "user", "content": "Who?"}], {}, "inputs: .*system prompt.*whole conversations"),
        ([SYSTEM, {"role": "user", "content": "Who?"}], {"verifier": "chatty"}, "another system prompt"),
        ("Who?", {"verifier": "talking"}, "lacks a system prompt"),
        ("Who?", {"verifier": "reading"}, "needs the field context"),
        ([{"question": "Who?", "context": "x"}], {}, r"inputs\[0\]: .*no place for the field context"),
        ({"question": "Who?"}, {"mode": "generate", "verifier": None}, "fields needs a verifier"),
        ("Who?", {"mode": "check", "answers": ["Me"]}, "cannot check another's"),
        ("Who?", {"fallback": "big"}, "fallback: no upstream is named 'big'"),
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
