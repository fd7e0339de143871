"""A real server in front of a real vLLM, which is left, killed and replaced."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

from lasttoken.api.request import Parameters, PredictRequest
from lasttoken.core.errors import Cancelled, InvalidInput, LoadFailed, NonFiniteOutput
from lasttoken.store.states import StateStore
from tests.server.serving import post_unread
from tests.support.admin import AdminClient, wait_for
from tests.support.models import END, byte_tokenizer, save_tiny
from tests.support.servers import serve
from tests.support.services import ask, assert_exact_states
from tests.support.stock import TOLERANCE, Stock
from tests.vllm.servers import run_vllm, service_over

KEY, POISON = "vllm-key-for-tests", 5
SHAPE = {"max_position_embeddings": 32768, "eos_token_id": [END, *range(200, 240)]}
ENDLESS = {"max_new_tokens": 30000, "ignore_eos": True, "logit_bias": {POISON: -100}, "n": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def poison(model):
        model.model.embed_tokens.weight[POISON].fill_(torch.nan)
        model.lm_head.weight[POISON].zero_()  # or an answer might hold it

    return save_tiny(tmp_path_factory.mktemp("model"), "llama", edit=poison, **SHAPE)


@pytest.fixture(scope="module")
def vllm(model):
    with run_vllm(model, "--layers", "2", "--api-key", KEY) as vllm:
        yield vllm


@pytest.fixture(scope="module")
def service(vllm):
    with service_over(vllm, vllm_api_key=KEY) as service:
        yield service


@pytest.fixture(scope="module")
def server(vllm):
    with serve("--vllm-url", vllm.url, env={"LASTTOKEN_VLLM_API_KEY": KEY}) as server:
        yield server


def predict(server, inputs, **parameters):
    body = {"inputs": inputs, "parameters": {"return_token_ids": True} | parameters}
    return httpx.post(f"{server.url}/predict", json=body, timeout=600)


def health(server):
    return httpx.get(f"{server.url}/health", timeout=120)


def questions(server, count):
    rows = [{"question": f"What is {number} + 1?", "answers": [str(number + 1)]} for number in range(count)]
    (server.folder / "data" / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sampling = {"n": 2, "max_new_tokens": 3, "temperature": 0}
    return {"input_file": "questions.jsonl", "concurrency": 1, "trial": False, **sampling}


def test_what_this_engine_cannot_give_is_refused_by_name(service):
    assert service.info()["layers_on_offer"] == [2, 4]
    refusals = [
        ({"layers": [1]}, r"parameters\.layers: .*1 is not on offer.*--layers"),
        ({"typical_p": 0.5, "temperature": 1}, r"parameters\.typical_p: the vLLM engine has no such option"),
        ({"temperature": 3}, r"temperature must be in \[0, 2\]"),
        ({"min_tokens": 1, "stop_token_ids": list(range(6, 200))}, "min_tokens takes at most"),
    ]
    for parameters, message in refusals:
        with pytest.raises(InvalidInput, match=message):
            ask(service, "Hi", **parameters)
    assert ask(service, "Hi", mode="embed", layers=[2, -1], final_norm=False)["hit_cap"] == [0]


def test_a_wrong_key_dtype_tokenizer_or_config_stops_the_start(vllm, model, tmp_path):
    other_tokens, other_rope = (shutil.copytree(model, tmp_path / name) for name in ("tokens", "rope"))
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(other_tokens)
    config = json.loads((other_rope / "config.json").read_text())
    (other_rope / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    faults = [
        ({"vllm_api_key": "wrong"}, "LASTTOKEN_VLLM_API_KEY"),
        ({"dtype": "bfloat16"}, "vLLM runs in float32"),
        ({"model": str(other_tokens)}, "tokenizer here has other tokens"),
        ({"model": str(other_rope)}, "other values for rms_norm_eps"),
    ]
    for settings, message in faults:
        with pytest.raises(LoadFailed, match=message):
            service_over(vllm, **{"vllm_api_key": KEY} | settings)


def test_no_weights_are_needed_on_our_side(vllm, model, service, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    with service_over(vllm, vllm_api_key=KEY, model=str(copy)) as bare:
        assert bare.info()["fingerprint"] == service.info()["fingerprint"]
        assert_exact_states(ask(bare, "Hi", mode="embed"), Stock.of(model))


def test_the_self_check_notices_the_state_of_a_neighbouring_token(vllm, monkeypatch):
    from lasttoken.engine.vllm import body

    prompt_body = body._prompt

    def cut_short(prompt, n):  # as a plugin would that read one token early
        sent = prompt_body(prompt, n)
        return sent | {"tokens": (prompt.tokens[0], *prompt.tokens[:-1])} if len(sent["positions"]) == 1 else sent

    monkeypatch.setattr(body, "_prompt", cut_short)
    with pytest.raises(LoadFailed, match=r"self-check: .* a cached state"):
        service_over(vllm, vllm_api_key=KEY)


def test_vllms_own_routes_still_work_and_cannot_break_the_worker(vllm, service):
    for wanted in ("nonsense", 1, ["a"]):
        body = {"prompt": [7, 8], "max_tokens": 2, "vllm_xargs": {"lasttoken": wanted}}
        reply = httpx.post(f"{vllm.url}/v1/completions", json=body, headers={"Authorization": f"Bearer {KEY}"})
        assert reply.status_code == 200, reply.text
    service.check_health()


def test_a_cancel_reaches_vllm(vllm, service):
    call = service.submit(PredictRequest(inputs="Hi", parameters=Parameters(**ENDLESS)))
    wait_for(lambda: service.stats().running == 3)
    call.cancel()
    with pytest.raises(Cancelled):
        call.reply()
    wait_for(lambda: vllm.metric("num_requests_running") == 0, seconds=20)
    assert (vllm.metric("kv_cache_usage_perc"), service.stats().open_requests) == (0, 0)


def test_a_caller_that_leaves_the_server_leaves_vllm(vllm, server):
    with post_unread(server.url, "/predict", {"inputs": "Hi", "parameters": ENDLESS}):
        wait_for(lambda: vllm.metric("num_requests_running") == 3)
    wait_for(lambda: vllm.metric("num_requests_running") == 0, seconds=20)


def test_collect_then_train_then_served_scores(server, model):
    rows = [{"text": f"{number} is {'ab'[number % 2]}.", "label": number % 2} for number in range(200)]
    (server.folder / "data" / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with AdminClient(server) as admin:
        job = admin.ended(admin.submit("collect", input_file="texts.jsonl", output="texts", layers=[2]))
        assert job["state"] == "succeeded", job
        job = admin.ended(admin.submit("train-verifier", store="texts", name="odd", num_epochs=5))
        assert job["state"] == "succeeded", job
    body = {"inputs": ["1001 is b.", "1000 is a."], "parameters": {"mode": "embed", "verifier": "odd"}}
    scores = predict(server, body["inputs"], **body["parameters"]).json()["score"]
    assert scores[0] > 0.5 > scores[1]

    from lasttoken import EndpointHandler

    own = EndpointHandler(model, dtype="float32", kernels="torch", data_dir=server.folder / "data")
    assert own(body)["score"] == pytest.approx(scores, abs=TOLERANCE)
    own.close()


def test_when_vllm_dies_callers_get_503_and_a_job_goes_on_once_it_is_back(vllm, server, model):
    settings = questions(server, 1500)
    with AdminClient(server) as admin, ThreadPoolExecutor(1) as pool:
        job_id = admin.submit("collect", **settings, output="disturbed")
        in_flight = pool.submit(predict, server, "Hi", **ENDLESS)
        admin.wait_until(job_id, lambda job: job["progress"] and job["progress"]["done"] > 100)
        vllm.kill()
        assert (in_flight.result().status_code, in_flight.result().json()["error_type"]) == (503, "unavailable")
        wait_for(lambda: health(server).status_code == 503, seconds=20)
        assert "No reply from vLLM" in health(server).text
        assert predict(server, "Hi").status_code == 503
        assert admin.job(job_id)["state"] == "running"

        vllm.start()
        wait_for(lambda: health(server).status_code == 200)
        assert_exact_states(predict(server, [[7, 8, 9]], mode="embed").json(), Stock.of(model))
        assert admin.ended(job_id)["state"] == "succeeded"
        assert admin.ended(admin.submit("collect", **settings, output="calm"))["state"] == "succeeded"
    disturbed, calm = (StateStore(server.folder / "data" / name) for name in ("disturbed", "calm"))
    assert [(row.id, row.text) for row in disturbed] == [(row.id, row.text) for row in calm]
    assert len(calm) == 3000
    assert np.abs(disturbed.hidden - calm.hidden).max() <= TOLERANCE


def test_a_non_finite_state_is_an_error(service):
    wait_for(lambda: service.stats().kv_capacity_tokens and not service._engine._fault)
    for mode in ("embed", "generate"):
        with pytest.raises(NonFiniteOutput, match="non-finite"):
            ask(service, [[7, POISON, 8]], mode=mode, max_new_tokens=2)


def test_a_vllm_that_comes_back_with_other_weights_is_never_used(vllm, server, tmp_path):
    other = save_tiny(tmp_path, "llama", edit=lambda model: model.lm_head.weight.mul_(2), **SHAPE)
    vllm.kill()
    vllm.start(other)
    wait_for(lambda: "a change to its weights" in health(server).text)
    assert predict(server, "Hi").status_code == 503
