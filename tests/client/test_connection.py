import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lasttoken import Client
from lasttoken.client import connection
from lasttoken.core import errors


class Scripted(BaseHTTPRequestHandler):
    """Stands for the proxies and hosts in front of a model: gives the server's `replies` in turn."""

    def do_POST(self):
        self.server.seen.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        status, body, headers = self.server.replies.pop(0)
        content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.delenv("LASTTOKEN_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.url, server.replies, server.seen, server.waits = f"http://127.0.0.1:{server.server_port}", [], [], []
        monkeypatch.setattr(connection, "sleep", server.waits.append)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_importing_the_client_loads_no_torch():
    code = "import sys; from lasttoken import Client; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_waits_longer_each_time_and_at_least_as_asked(host):
    host.replies += [
        (503, "waking up", {}),
        (503, "waking up", {"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}),
        (429, {"error": "full"}, {"Retry-After": "7"}),
        (429, {"error": "full"}, {"Retry-After": "9999"}),
        (200, {"fine": True}, {}),
    ]
    assert Client(host.url).predict({"inputs": "Hi"}) == {"fine": True}
    assert 0.5 <= host.waits[0] < 1 <= host.waits[1] < 2
    assert host.waits[2:] == [7, 60]
    assert len({body for *_, body in host.seen}) == 1


@pytest.mark.parametrize(
    ("status", "body", "failure", "message", "calls"),
    [
        (429, {"error": "The queue is full"}, errors.Overloaded, "queue is full", 3),
        (503, "<html>Scaled to zero</html>", errors.Unavailable, "503.*Scaled to zero", 3),
        (400, {"detail": "inputs: too long"}, errors.InvalidInput, "^inputs: too long$", 1),
        (401, {"error": "Wrong key"}, errors.Unauthorized, "Wrong key", 1),
        (500, {"error": "It broke"}, errors.LasttokenError, "It broke", 1),
        (200, "<html>Sign in</html>", errors.LasttokenError, "200.*Sign in", 1),
    ],
)
def test_failures_keep_their_kind_and_cause(host, status, body, failure, message, calls):
    host.replies += [(status, body, {})] * 3
    with pytest.raises(failure, match=message):
        Client(host.url, retries=2).predict({"inputs": "Hi"})
    assert len(host.seen) == calls


def test_sends_the_key_and_keeps_a_path_prefix(host, monkeypatch):
    host.replies += [(200, {}, {})] * 3
    Client(f"{host.url}/models/smol/").predict({"inputs": "Hi"})
    monkeypatch.setenv("LASTTOKEN_API_KEY", "from-the-environment\n")
    Client(host.url).predict({"inputs": "Hi"})
    Client(host.url, "given").predict({"inputs": "Hi"})
    assert [(path, headers["Authorization"]) for path, headers, _ in host.seen] == [
        ("/models/smol/predict", None),
        ("/predict", "Bearer from-the-environment"),
        ("/predict", "Bearer given"),
    ]


def test_parts_from_two_models_are_not_joined(host):
    host.replies += [(200, {"hidden": [[1.0]], "fingerprint": name}, {}) for name in "ab"]
    with pytest.raises(errors.Conflict, match="fingerprint changed"):
        Client(host.url, rows_per_part=1).predict({"inputs": ["one", "two"]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": ["fine"] * 5 + [""]}, r"inputs\[5\]"),
        ({"inputs": ["a", "b"], "parameters": {"seed": [1, 2, 3]}}, "seed: 3 given for 2 inputs"),
        ({"inputs": ["a", "b"], "parameters": {"mode": "embed", "answers": ["x"]}}, "answers: 1 given"),
        ({"inputs": "a", "parameters": {"max_new_token": 5}}, "max_new_token: unknown field"),
        ({"inputs": "a", "parameters": {"temperature": float("nan")}}, "temperature"),
        ({"inputs": "a", "stream": True}, "stream"),
        ({"inputs": {"a", "b"}}, "not JSON"),
        ({"inputs": []}, "inputs"),
    ],
)
def test_a_bad_request_is_refused_before_any_part_is_sent(host, body, message):
    with pytest.raises(errors.InvalidInput, match=message):
        Client(host.url, rows_per_part=1).predict(body)
    assert host.seen == []


def test_a_closed_port_is_reported_at_once():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(errors.Unavailable, match=f"No reply from {url}"):
            Client(url).get("/info")


@pytest.mark.parametrize("url", ["localhost:8000", "", "http://", "http://localhost:port"])
def test_a_bad_url_is_named(url):
    with pytest.raises(errors.InvalidInput, match="URL"):
        Client(url)
