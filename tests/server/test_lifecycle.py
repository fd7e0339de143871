import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import psutil

from tests.server.serving import wait_until
from tests.support.servers import serve


def refuses_connections(url):
    address = urlsplit(url)
    with socket.socket() as probe:
        return probe.connect_ex((address.hostname, address.port)) != 0


def last_event(lines):
    return json.loads([line for line in lines if line][-1].removeprefix("data: "))


def repeating(tokens):
    return {"inputs": "my private prompt\n~", "parameters": {"chat": False, "max_new_tokens": tokens}, "stream": True}


def test_sigterm_lets_accepted_requests_finish_and_the_log_holds_no_secret(scripted_model):
    headers = {"authorization": "Bearer sesame", "x-request-id": "trace-1"}
    with (
        serve(
            "--model",
            scripted_model,
            "--kernels",
            "torch",
            "--device",
            "cpu",  # or a CUDA build warns that it has no card
            "--drain-seconds",
            "120",
            env={"LASTTOKEN_API_KEY": "sesame"},
        ) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False) as http,
    ):
        assert http.post("/predict?inputs=private", json={"inputs": "private", "private": 1}).status_code == 422
        assert http.get("/private").status_code == 404
        assert http.get("/info", headers={"authorization": "Bearer private"}).status_code == 401
        with http.stream("POST", "/predict", json=repeating(1000)) as response:
            server.process.terminate()
            wait_until(lambda: refuses_connections(server.url))
            assert last_event(response.iter_lines())["n_tokens"] == [1000]
        assert server.process.wait(60) == 0
        log = server.log()
    assert "POST /predict 200" in log and "id=trace-1" in log
    assert not any(word in log for word in ("private", "sesame", "Traceback", "WARNING")), log


def test_health_is_503_during_the_load_and_a_request_that_outlasts_the_drain_is_told_so(scripted_model):
    with serve("--model", scripted_model, "--kernels", "torch", "--drain-seconds", "0", wait=False) as server:
        wait_until(lambda: not refuses_connections(server.url))
        assert httpx.get(f"{server.url}/health", timeout=120).status_code == 503
        server.wait_until_healthy()
        with httpx.stream("POST", f"{server.url}/predict", json=repeating(30000), timeout=120) as response:
            threads = {thread.id for thread in psutil.Process(server.process.pid).threads()} - {server.process.pid}
            os.kill(min(threads), signal.SIGTERM)  # Linux prefers the thread that is named, which is not the main one
            assert last_event(response.iter_lines())["error_type"] == "unavailable"
        assert server.process.wait(60) == 0


STUCK = """
import ctypes, sys
from types import SimpleNamespace
from lasttoken import Settings
from lasttoken.server import gateway, lifecycle

class Stuck(gateway.Gateway):
    def load(self):
        return SimpleNamespace(stats=None, close=lambda: ctypes.PyDLL(None).sleep(600))  # with the GIL held

lifecycle._STOPPING_SECONDS = 1
lifecycle.run(Stuck(Settings(port=0, drain_seconds=1, data_dir=sys.argv[1])))
"""


def test_sigterm_ends_a_server_that_is_stuck_in_native_code(tmp_path):
    with subprocess.Popen([sys.executable, "-c", STUCK, tmp_path], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready" in line for line in server.stderr)
            server.terminate()
            assert server.wait(30) == 1 and "Timeout" in server.stderr.read()
        finally:
            server.kill()
