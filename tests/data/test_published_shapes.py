"""Small files in the shapes of well-known datasets, each taken to a trained verifier by flags alone."""

import json

import pytest
from typer.testing import CliRunner

from lasttoken import Settings, StateStore, Verifier
from lasttoken.cli import app
from lasttoken.core.errors import InvalidInput
from lasttoken.evaluation import metrics
from lasttoken.service import Service
from tests.server.serving import served
from tests.support.models import save_tiny

NUMBERS = range(24)
# The model can say only these, and the references take turns, so that it is right about half the time.
WORDS = ("A", "B")


def squad():
    def paragraph(number):
        answers = [{"text": WORDS[number % 2], "answer_start": 0}]
        return {"context": f"Room {number}.", "qas": [{"id": f"q{number}", "question": "Which?", "answers": answers}]}

    return {"version": "1.1", "data": [{"title": "Rooms", "paragraphs": list(map(paragraph, NUMBERS))}]}


def triviaqa():
    def row(number):
        return {"Question": f"Who is {number}?", "Answer": {"Value": "Other", "Aliases": ["Other", WORDS[number % 2]]}}

    return {"Data": list(map(row, NUMBERS)), "Domain": "Web", "Version": 1.0}


def mmlu():
    return [{"question": f"Is {n} odd?", "subject": "sums", "choices": ["no", "yes"], "answer": n % 2} for n in NUMBERS]


def chat_log():
    def row(number):
        turns = [
            ("user", "Hi"),
            ("assistant", "Hello"),
            ("user", f"Is {number} odd?"),
            ("assistant", WORDS[number % 2]),
        ]
        return {"messages": [{"role": role, "content": text} for role, text in turns], "label": number % 2}

    return list(map(row, NUMBERS))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    settings = Settings(model=str(save_tiny(folder / "model", "llama")), data_dir=folder, kernels="torch")
    service = Service(settings)
    with served(settings, service) as http:
        yield http, folder
    service.close()


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return json.loads(result.stdout)["report"]


@pytest.mark.parametrize(
    ("make", "flags", "prompt", "references", "from_rows"),
    [
        (
            squad,
            ["--columns", '{"answers": "answers.text"}', "--prompt-template", "{title}: {context} {question}"],
            "Rooms: Room 1. Which?",
            ["B"],
            ["context", "title"],
        ),
        (triviaqa, ["--columns", '{"answers": "answer.aliases"}'], "Who is 1?", ["Other", "B"], []),
        (mmlu, [], "Is 1 odd?\nA. no\nB. yes", ["yes"], ["choices"]),
        (chat_log, [], "Hello", None, ["messages"]),
    ],
    ids=["SQuAD", "TriviaQA", "MMLU", "chat log"],
)
def test_from_the_file_to_a_verifier(server, make, flags, prompt, references, from_rows, monkeypatch):
    monkeypatch.setattr(metrics, "REPLICATES", 20)
    http, folder = server
    name = make.__name__
    (folder / f"{name}.json").write_text(json.dumps(make(), indent=1))
    steered = ["--response-format", json.dumps({"type": "json_schema", "schema": {"enum": WORDS}})]
    collect = ["collect", "--input-file", folder / f"{name}.json", "--url", http.url, *flags]

    shown = command(*collect, "--preview")["preview"][1]
    assert prompt in shown["prompt"] and shown.get("references") == references
    command(*collect, *steered, "--n", 2, "--grading", "contains", "--output", folder / name)
    store = StateStore(folder / name)
    if references:
        assert [each.label for each in store] == [
            int(WORDS[row // 2 % 2] in each.text) for row, each in enumerate(store)
        ]
    command("train-verifier", "--store", store.path, "--name", name, "--data-dir", folder, "--num-epochs", 1)

    assert Verifier.load(folder / "verifiers" / name).recipe.from_rows == from_rows
    if references:
        answer = ["answer", folder / f"{name}.json", "--verifier", name, "--url", http.url, "--n", 1]
        run = CliRunner().invoke(app, list(map(str, answer)), catch_exceptions=False)
        lines = list(map(json.loads, run.stdout.splitlines()))
        assert [each["question"] for each in lines] == [each.question for each in store.greedy]
        scores = Verifier.load(folder / "verifiers" / name).score(store.greedy)
        assert [each["score"] for each in lines] == pytest.approx(scores, abs=1e-4)
        assert "Warning" not in run.stderr
    bare = http.post("/predict", json={"inputs": "Which?", "parameters": {"mode": "answer", "verifier": name}}).json()
    if make is squad:
        assert "needs the field title, context" in bare["error"]
        (folder / "bare.csv").write_text("title,question\nRooms,Which?\n")
        with pytest.raises(InvalidInput, match=r"bare\.csv.*context}, which is none of"):
            command("answer", folder / "bare.csv", "--verifier", name, "--url", http.url)
    elif make is mmlu:
        assert "lacks choices" in bare["error"]
    elif make is chat_log:
        turns = chat_log()[0]["messages"][:-1]
        check = {"mode": "check", "verifier": name, "answers": ["A"]}
        checked = http.post("/predict", json={"inputs": [turns], "parameters": check}).json()
        assert checked["score"] == pytest.approx(Verifier.load(folder / "verifiers" / name).score(store)[:1], abs=1e-4)
