"""Real servers on loopback inside the test process, which start at once and leave their service in reach."""

import json
import socket
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
from prometheus_client.parser import text_string_to_metric_families

from lasttoken.server.admin import Admin
from lasttoken.server.app import create_app
from lasttoken.server.gateway import Gateway
from lasttoken.server.http_thread import HttpThread, listen, url_of

FRANCE = "What is the capital of France?"
PARIS = "The capital of France is Paris."


@contextmanager
def served(settings, service=None):
    """Yields an httpx client, with the server's `url` and `gateway` on it."""
    gateway = Gateway(settings)
    listener = listen("127.0.0.1", 0)
    url = url_of(*listener.getsockname())
    thread = HttpThread(create_app(gateway, Admin(settings)), listener)
    thread.start()
    if service:
        gateway.open(service)
    try:
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
            http.url, http.gateway = url, gateway
            yield http
    finally:
        thread.drain(30)


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(
        each.value for each in samples if each.name == f"lasttoken_{name}" and labels.items() <= each.labels.items()
    )


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def post_unread(url, path, body):
    """Sends a request and returns its socket, which has little room for the reply."""
    address, content = urlsplit(url), json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.connect((address.hostname, address.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
    )
    return connection
