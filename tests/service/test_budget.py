"""What a request may make the service hold or compute."""

import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from lasttoken.answer.policy import Policy
from lasttoken.api.request import PredictRequest
from lasttoken.core.errors import Cancelled, Overloaded, TooLarge
from lasttoken.core.strict import parse
from lasttoken.service.budget import SMALL_BYTES, Budget, Share
from lasttoken.service.results import Extras
from lasttoken.service.run import EngineRun
from lasttoken.verifier.recipe import Recipe
from tests.server.serving import wait_until
from tests.support.models import save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, service_on

LIMIT = 2**22
STATES = {"mode": "embed", "position": "all", "layers": [0, 1, 2, 3]}  # about 0.6 MB for 200 tokens
TEXT = "x" * 200


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    model = save_tiny(folder / "model", "llama")
    with service_on(model, data_dir=folder, kernels="torch", max_open_reply_bytes=LIMIT) as service:
        yield service


@pytest.fixture(autouse=True)
def _all_is_given_back(service):
    yield
    assert service.budget.used == 0
    wait_until(lambda: service.stats().open_requests == 0, 10)


def submit(service, inputs, extras=None, left=None, **parameters):
    return service.submit(parse(PredictRequest, {"inputs": inputs, "parameters": parameters}), extras, left=left)


def under(schema):
    return {"max_new_tokens": 2, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def overlapping(count, letter="a"):
    return {"allOf": [{"type": "string", "pattern": f"{letter}{number}"} for number in range(count)]}


def test_every_round_of_a_decision_is_counted_before_the_first(service):
    folder = service.settings.data_dir / "verifiers" / "quiz"
    plain = write_verifier(folder, ask(service, "Hi", mode="embed"))
    recipe = Recipe(max_new_tokens=8, n=4, grading="contains")
    replace(plain, recipe=recipe, trained_on="generated answers", policy=Policy(n=28)).save(folder)
    asked = STATES | {"mode": "answer", "verifier": "quiz"}
    assert len(ask(service, ["Who?"] * 8, **asked, n=1)["hidden"]) == 8
    before = service.stats().prompt_tokens
    with pytest.raises(TooLarge, match="max_open_reply_bytes"):
        ask(service, ["Who?"] * 8, **asked)
    assert service.stats().prompt_tokens == before


def test_logprobs_are_counted_for_every_row(service):
    echoed = {
        "extras": Extras(top_logprobs=20, prompt_logprobs=True),
        "logprobs": True,
        "max_new_tokens": 1,
        "chat": False,
    }
    call = submit(service, [TEXT], **echoed)
    assert len(call.rows()[0].prompt_tokens[-1].top) == 20
    call.release()
    with pytest.raises(TooLarge, match="max_open_reply_bytes"):
        submit(service, [TEXT], n=16, **echoed)


def test_answers_that_outgrow_the_budget_end_and_those_that_must_are_refused_at_once(service):
    scored = {"extras": Extras(top_logprobs=20), "logprobs": True, "n": 8, "max_new_tokens": 200}
    with pytest.raises(TooLarge, match="max_new_tokens"):
        submit(service, "Hi", min_tokens=200, **scored)
    call = submit(service, "Hi", logit_bias={9: 100}, **scored)
    with pytest.raises(TooLarge):
        call.rows()
    assert call.generated_tokens < 8 * 60
    call.release()


def test_a_reply_that_is_not_read_keeps_large_requests_waiting_and_no_small_one(service):
    unread = submit(service, [TEXT] * 4, **STATES)
    unread.done.result()
    waiting, leaving = (submit(service, [TEXT] * 4, **STATES) for _ in range(2))
    before = service.stats().prompt_tokens
    assert ask(service, [[7]], max_new_tokens=1)["n_tokens"] == [1]
    assert not waiting.done.done()
    leaving.release()
    unread.release()
    assert len(waiting.rows()) == 4
    waiting.release()
    wait_until(lambda: service.stats().prompt_tokens - before == 1 + 4 * 201, 5)
    with pytest.raises(Cancelled):
        leaving.rows()


def test_a_call_that_is_dropped_gives_its_share_back(service):
    submit(service, [TEXT] * 4, **STATES).done.result()
    wait_until(lambda: gc.collect() >= 0 and service.budget.used == 0, 5)


def test_release_frees_the_states_while_the_call_is_still_held(service):
    call = submit(service, [TEXT], **STATES)
    states = weakref.ref(call.rows()[0].hidden)
    call.release()
    assert states() is None


def test_random_requests_never_pass_the_limit_and_all_start():
    chance, budget, running, started = random.Random(0), Budget(LIMIT), [], []
    accepted = 0
    for _ in range(2000):
        if running and chance.random() < 0.5:
            running.pop(chance.randrange(len(running))).close()
            continue
        share = Share(budget)
        try:
            share.grow(chance.randrange(LIMIT // 1000))
            budget.reserve(share, chance.randrange(LIMIT), lambda own=share: (running.append(own), started.append(own)))
            accepted += 1
        except (TooLarge, Overloaded):
            share.close()
        assert sum(each.size for each in running if each.size > SMALL_BYTES) <= LIMIT
    while running:
        running.pop().close()
    assert (len(started), budget.used) == (accepted, 0)


def test_a_fault_while_rows_are_gathered_fails_the_request_and_frees_its_place(service, monkeypatch):
    monkeypatch.setattr(EngineRun, "_take", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ask(service, "Hi", max_new_tokens=200, ignore_eos=True)


@pytest.mark.parametrize("schema", [overlapping(30), {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}])
def test_a_schema_that_is_dear_to_compile_is_refused_and_costs_this_process_nothing(service, schema):
    process = psutil.Process()
    before = process.memory_info().rss
    with ThreadPoolExecutor(7) as pool:
        refused = [pool.submit(ask, service, "Hi", **under(schema)) for _ in range(7)]
        assert ask(service, "Hi", max_new_tokens=1)["n_tokens"] == [1]
    for each in refused:
        assert isinstance(each.exception(), TooLarge)
        assert "response_format: compiling the schema" in str(each.exception())
    assert process.memory_info().rss - before < 50 * 2**20


def test_compiling_ends_when_its_caller_leaves(service):
    def trials():
        return [each for each in psutil.Process().children() if "grammar_trial" in " ".join(each.cmdline())]

    left = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        leaving = pool.submit(submit, service, "Hi", left=left, **under(overlapping(30, "b")))
        while not (leaving.done() or trials()):
            time.sleep(0.002)
        left.set()
    assert isinstance(leaving.exception(), Cancelled)
    assert not trials()
