"""Callers that leave, stall or crowd in, and an engine that fails."""

import socket
from contextlib import closing

import pytest

from lasttoken.core.errors import StepFailed
from lasttoken.server import http_thread
from lasttoken.service import Service
from lasttoken.service.call import PlainCall
from tests.server.serving import events, metric, post_unread, served, wait_until

ENDLESS = {"inputs": "~", "parameters": {"chat": False, "max_new_tokens": 30000}}


def idle(service):
    stats = service.stats()
    return stats.running == stats.waiting == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_leaves_frees_its_sequences(scripted, scripted_service, stream):
    before = scripted_service.stats().generated_tokens
    with post_unread(scripted.url, "/predict", ENDLESS | {"stream": stream}):
        wait_until(lambda: scripted_service.stats().generated_tokens > before)
    wait_until(lambda: idle(scripted_service) and metric(scripted, "open_requests") == 0)
    assert scripted_service.stats().generated_tokens - before < 30000


def test_a_reader_that_stalls_holds_up_no_one_and_no_place_in_the_queue(serve_scripted, scripted_service):
    body = {"prompt": "-" * 60_000 + " ~\n~", "n": 256, "echo": True, "max_tokens": 2, "stream": True}  # 15 MB back
    before = scripted_service.stats().generated_tokens
    with serve_scripted(max_queue=1) as http, post_unread(http.url, "/v1/completions", body):
        wait_until(lambda: scripted_service.stats().generated_tokens - before == 256 * 2)
        wait_until(lambda: metric(http, "open_requests") == 0)
        assert http.post("/predict", json={"inputs": "Hi"}).json()["hit_cap"] == [0]
        assert metric(http, "requests_total", route="/v1/completions") == 0, "the stream should still be stuck"


@pytest.mark.parametrize("options", [{}, {"encoding": "safetensors"}])
def test_a_reply_that_is_not_read_counts_until_its_deadline(scripted_settings, options):
    settings = scripted_settings.model_copy(update={"max_open_reply_bytes": 2**27, "body_timeout_seconds": 2})
    parameters = {"mode": "embed", "position": "all", "layers": [0, 1]} | options
    large = {"inputs": [[*range(100, 200)]] * 400, "parameters": parameters}  # 15 MB of float32
    with (
        closing(Service(settings)) as service,
        served(settings, service) as http,
        post_unread(http.url, "/predict", large) as unread,
    ):
        unread.recv(1)
        assert metric(http, "open_reply_bytes") > 15 * 10**6
        assert http.post("/predict", json={"inputs": "Hi", "parameters": {"max_new_tokens": 1}}).status_code == 200
        assert http.post("/predict", json=large).status_code == 200  # it waits for room
        assert metric(http, "requests_total", route="/predict") >= 2
        wait_until(lambda: metric(http, "open_reply_bytes") == metric(http, "open_body_bytes") == 0, 5)


def test_a_connection_that_never_finishes_its_headers_is_closed(serve_scripted, monkeypatch):
    monkeypatch.setattr(http_thread, "_KEEP_ALIVE_SECONDS", 0.2)
    with serve_scripted(body_timeout_seconds=0.1) as http:
        with socket.create_connection((http.base_url.host, http.base_url.port), 20) as connection:
            connection.sendall(b"POST /predict HTTP/1.1\r\n")
            assert connection.recv(1) == b""
        long = {"inputs": "~", "parameters": {"chat": False, "max_new_tokens": 300}}
        assert http.post("/predict", json=long).json()["n_tokens"] == [300]


def test_a_full_queue_answers_429_while_the_work_goes_on(serve_scripted):
    with serve_scripted(max_queue=1) as http:
        wait_until(lambda: metric(http, "running") == 0)  # vLLM's count is up to a second old
        with post_unread(http.url, "/predict", ENDLESS):
            wait_until(lambda: metric(http, "running") == 1)
            native = http.post("/predict", json={"inputs": "Hi"})
            foreign = http.post("/v1/completions", json={"prompt": "Hi"})
            assert metric(http, "running") == 1 and http.get("/health").status_code == 200
        assert native.status_code == foreign.status_code == 429 and native.headers["retry-after"] == "1"
        assert native.json()["error_type"] == "overloaded" and "limit of 1 " in native.json()["error"]
        assert foreign.json()["error"]["type"] == "rate_limit_error"
        wait_until(lambda: http.post("/predict", json={"inputs": "Hi"}).status_code == 200)


def test_health_is_503_until_the_model_is_loaded_and_after_the_engine_stops(scripted_settings):
    with served(scripted_settings) as http:
        for response in (http.get("/health"), http.post("/predict", json={"inputs": "Hi"})):
            assert response.status_code == 503 and "loading" in response.json()["error"]
        service = Service(scripted_settings)
        http.gateway.open(service)
        assert http.get("/health").status_code == 200
        with http.stream("POST", "/predict", json=ENDLESS | {"stream": True}) as open_stream:
            service.close()
            open_stream.read()
        assert events(open_stream)[-1]["error_type"] == "unavailable"
        response = http.get("/health")
        assert response.status_code == 503 and "stopped" in response.json()["error"]


@pytest.mark.parametrize("error", [StepFailed("The step failed"), KeyError("my private prompt")])
def test_a_failure_has_the_protocols_shape_and_the_server_goes_on(scripted, monkeypatch, caplog, error):
    def fail(call):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(PlainCall, "rows", fail)
        plain = scripted.post("/predict", json={"inputs": "Hi"})
        stream = events(scripted.post("/v1/completions", json={"prompt": "Hi", "stream": True}))
    assert plain.status_code == 500 and "x-request-id" in plain.headers
    assert stream[-1]["error"]["message"] == plain.json()["error"]
    assert "private" not in plain.text + caplog.text
    assert scripted.post("/predict", json={"inputs": "Hi"}).status_code == 200
