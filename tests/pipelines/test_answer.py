"""The job kind `answer`, and the client's deciding calls, against a real server."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from lasttoken import Client, answer_questions
from lasttoken.answer.policy import Policy
from lasttoken.cli import app
from lasttoken.client.predictor import Predictor
from lasttoken.core.errors import Conflict, InvalidInput, NotFound
from lasttoken.pipelines.context import Watcher
from lasttoken.verifier.recipe import Recipe
from tests.jobs.library import finish
from tests.server.serving import served, wait_until
from tests.support.models import END, save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, service_on
from tests.support.upstreams import mock_upstream

RECIPE = Recipe(
    prompt_template="Q: {question}\nA:", chat=False, n=2, max_new_tokens=3, temperature=0.8, grading="exact"
)
QUESTIONS = [f"{word} {number}?" for word in ("Who is", "Where was", "x") for number in range(8)]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    data = tmp_path_factory.mktemp("answer")
    model = save_tiny(data / "model", "llama", eos_token_id=[END, *range(190, 250)])
    settings = {"data_dir": data, "kernels": "torch", "admin_key": "admin", "record": True}
    with (
        mock_upstream(lambda _: "Ask me") as big,
        service_on(model, **settings, upstream=[big.entry("big")]) as service,
    ):
        plain = write_verifier(data / "verifiers/plain", ask(service, "Hi", mode="embed"))
        quiz = replace(plain, recipe=RECIPE, trained_on="generated answers", policy=Policy(n=2))
        quiz.save(data / "verifiers/quiz")
        replace(quiz, trained_on="supplied answers", policy=Policy(n=1)).save(data / "verifiers/checker")
        reading = {"prompt_template": "{context}\nQ: {question}\nA:", "from_rows": ["context", "choices"]}
        replace(quiz, recipe=RECIPE.model_copy(update=reading)).save(data / "verifiers/reader")
        (data / "q.csv").write_text(
            "ID;Question\r\n" + "".join(f"q{at};{each}\r\n" for at, each in enumerate(QUESTIONS))
        )
        with served(service.settings, service) as http:
            http.data, http.headers["Authorization"] = data, "Bearer admin"
            yield http


@pytest.fixture(autouse=True)
def _small_requests(monkeypatch):
    monkeypatch.setattr("lasttoken.pipelines.answer.run.QUESTIONS_PER_REQUEST", 2)


def command(http, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--url", http.url], catch_exceptions=False)


def decisions(text):
    return [(line["answer"], line["reason"]) for line in map(json.loads, text.splitlines())]


def expected(http, questions=QUESTIONS, verifier="quiz"):
    result = Client(http.url).answer(questions, verifier, seed=0)
    return list(zip(result.answer, result.reason, strict=True))


def test_the_command_prints_each_answer_or_its_reason_in_order(http, tmp_path):
    (tmp_path / "q.txt").write_text("\n\n".join(QUESTIONS))
    cut_off = expected(http).count((None, "cut_off"))
    answered = sum(answer is not None for answer, _ in expected(http))
    assert cut_off and answered
    for file in (tmp_path / "q.txt", http.data / "q.csv"):
        run = command(http, "answer", file, "--verifier", "quiz")
        assert decisions(run.stdout) == expected(http)
        assert f"Answered {answered} of 24" in run.stderr and f" {cut_off} cut_off" in run.stderr
    assert json.loads(run.stdout.splitlines()[7]).items() >= {"id": "q7", "question": QUESTIONS[7]}.items()
    (tmp_path / "q.txt").write_text("Who?\n" * 7 + "x" * 10**5)
    with pytest.raises(InvalidInput, match=r"q\.txt, line 8: "):
        command(http, "answer", tmp_path / "q.txt", "--verifier", "quiz")


def test_a_files_columns_are_the_recipes_fields(http, tmp_path):
    rows = [{"question": each, "context": f"On {each}", "choices": ["a", "b"]} for each in QUESTIONS[:6]]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert decisions(command(http, "answer", tmp_path / "q.jsonl", "--verifier", "reader").stdout) == expected(
        http, rows, "reader"
    )
    with pytest.raises(InvalidInput, match=r"q\.csv, line 2: .*context"):
        command(http, "answer", http.data / "q.csv", "--verifier", "reader")
    with pytest.raises(InvalidInput, match=r"q\.jsonl, line 1: .*context"):
        command(http, "answer", tmp_path / "q.jsonl", "--verifier", "quiz")


def test_a_stopped_run_resumes_without_asking_twice_and_replaces_no_other_file(http, tmp_path, monkeypatch):
    class StopsEarly(Watcher):
        def progress(self, done, total, unit):
            if done >= 10:
                raise KeyboardInterrupt

    settings = {"input_file": http.data / "q.csv", "verifier": "quiz", "output": tmp_path / "a.jsonl", "url": http.url}
    with pytest.raises(KeyboardInterrupt):
        answer_questions(**settings, watcher=StopsEarly())
    (tmp_path / "a.jsonl").write_text("mine")
    with pytest.raises(Conflict, match="does not hold the answers"):
        answer_questions(**settings, resume=True)
    (tmp_path / "a.jsonl").unlink()

    sent, predict = [], Predictor.predict
    monkeypatch.setattr(Predictor, "predict", lambda self, body: sent.extend(body["inputs"]) or predict(self, body))
    report = answer_questions(**settings, resume=True).report
    assert len(sent) <= 14 and decisions((tmp_path / "a.jsonl").read_text()) == expected(http)
    assert answer_questions(**settings, resume=True).report == report
    for other in ({"verifier": "checker"}, {"accuracy": 0.9}):
        with pytest.raises(Conflict, match="does not hold the answers"):
            answer_questions(**settings | other, resume=True)


def test_it_runs_as_a_servers_job(http):
    settings = {"input_file": "q.csv", "verifier": "quiz"}
    assert "name the file to write" in http.post("/admin/jobs/answer", json=settings).json()["error"]
    job_id = http.post("/admin/jobs/answer", json=settings | {"output": "a.jsonl"}).json()["id"]
    assert http.delete("/admin/library/verifiers/quiz").status_code == 409
    job = http.get(f"/admin/jobs/{finish(http.data, job_id, http.url)}").json()
    assert (job["error"], next(iter(job["report"]))) == (None, "verdict")
    assert decisions(http.get("/admin/files/a.jsonl").text) == expected(http)


@pytest.mark.parametrize(
    "change", [{"tasks": ["mine.yaml"]}, {"include_path": "model"}, {"confirm_run_unsafe_code": True}]
)
def test_a_servers_eval_runs_no_code_that_a_request_brings(http, change):
    http.put("/admin/files/mine.yaml?overwrite=true", content=b"task: mine")
    refused = http.post("/admin/jobs/eval", json={"tasks": ["gsm8k"], "output": "scores"} | change)
    assert (refused.status_code, "--trust-remote-code" in refused.json()["error"]) == (422, True)


def test_feedback_and_review_reach_the_recorded_answers(http):
    client = Client(http.url, admin_key="admin")
    first, second = client.answer(QUESTIONS[:2], "quiz").answer_id
    wait_until(lambda: http.get(f"/admin/traffic/{second}").is_success)
    client.feedback(first, True)
    command(http, "feedback", second, 0)
    assert [http.get(f"/admin/traffic/{each}").json()["feedback"] for each in (first, second)] == [1, 0]
    with pytest.raises(NotFound, match="ans_unknown"):
        client.feedback("ans_unknown", 1)

    client.answer([f"Why {number}?" for number in range(120)], "quiz", seed=0)
    wait_until(lambda: client.review("quiz", 0.5, limit=2)["items"])
    labels = {item["answer_id"]: True for item in client.review("quiz", 0.5, limit=2)["items"]}
    assert client.review("quiz", 0.5, labels)["labelled"] == 2


def test_an_abstention_goes_to_the_fallback(http):
    run = command(http, "answer", http.data / "q.csv", "--verifier", "quiz", "--fallback", "big")
    lines = list(map(json.loads, run.stdout.splitlines()))
    local = [answer for answer, _ in expected(http)]
    assert [(each["answer"], each["answered_by"]) for each in lines] == [
        ("Ask me", "big") if each is None else (each, "local") for each in local
    ]
    assert f"big gave {local.count(None)} of those answers" in run.stderr


def test_a_files_own_answers_are_checked(http, tmp_path):
    answers = [f"It is {number}." for number in range(6)]
    (tmp_path / "a.csv").write_text(
        "question,answer\n" + "".join(f"{q},{a}\n" for q, a in zip(QUESTIONS, answers, strict=False))
    )
    run = command(http, "answer", tmp_path / "a.csv", "--verifier", "checker", "--mode", "check")
    lines, result = (
        list(map(json.loads, run.stdout.splitlines())),
        Client(http.url).check(QUESTIONS[:6], answers, "checker"),
    )
    assert [(each["answer"], each["accepted"]) for each in lines] == list(zip(answers, result.accepted, strict=True))
    assert [each["confidence"] for each in lines] == pytest.approx(result.confidence, abs=1e-4)
    assert len(set(result.confidence)) == 6 and "Accepted 6 of 6" in run.stderr


@pytest.fixture
def inspected(http, tmp_path, monkeypatch):
    """Runs Inspect on the questions, and gives each one's output."""
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model

    import lasttoken.harnesses.inspect_provider  # noqa: F401

    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def run(name, system=None, **arguments):
        samples = [Sample(each, metadata={"context": "On it", "choices": ["a", "b"]}) for each in QUESTIONS[:8]]
        model = get_model(f"lasttoken/{name}", base_url=http.url, **arguments)
        (log,) = eval(
            Task(samples),
            system_message=system,
            model=model,
            max_tokens=3,
            max_retries=0,
            display="none",
            log_dir=str(tmp_path),
        )
        assert log.status == "success", log.error
        return [sample.output.metadata for sample in log.samples]

    return run


def test_inspect_logs_why_there_is_no_score(inspected):
    for metadata in inspected("any", "Be brief.", verifier="quiz"):
        assert metadata["score"] is None and "its recipe is not kept" in metadata["warning"]


def test_inspect_sends_a_samples_fields_and_logs_the_reason(inspected):
    logged = inspected("answer:reader", fields=["context", "choices"])
    assert {each["reason"] for each in logged} <= {None, "cut_off", "declined"}
    assert len({each["answer_id"] for each in logged}) == 8
