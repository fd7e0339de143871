"""Bodies that stall or crowd in, and the limits on their JSON."""

import json
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr

from lasttoken.core.errors import TooLarge
from lasttoken.server import json_body
from lasttoken.server.bodies import LARGE_BYTES
from tests.server.serving import metric, post_unread, wait_until

MB, PADDING = 2**20, b" " * (LARGE_BYTES + 1)
HI = {"inputs": "Hi"}


def begin(http, line, length, sent):
    """A request that sends only part of its body. With no length, it is chunked."""
    address = urlsplit(http.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=60)
    framing = f"Content-Length: {length}\r\n\r\n" if length else f"Transfer-Encoding: chunked\r\n\r\n{2**30:x}\r\n"
    connection.sendall(
        f"{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n{framing}".encode() + b" " * sent
    )
    return connection


@pytest.fixture
def serve(serve_scripted):
    return lambda **changes: serve_scripted(admin_key=SecretStr("key"), **changes)


@pytest.mark.parametrize("length", [2 * MB, None], ids=["declared", "chunked"])
def test_stalled_bodies_share_one_budget_and_leave_room_for_small_ones(serve, length):
    large = json.dumps(HI).encode() + b" " * MB
    with serve(max_body_bytes=2 * MB, max_open_body_bytes=4 * MB) as http:
        with ExitStack() as stalled:
            for count, line in enumerate(["POST /predict", "POST /admin/jobs/tokenize"], 1):
                stalled.enter_context(begin(http, line, length, 3 * MB // 2))
                wait_until(lambda count=count: metric(http, "open_body_bytes") == count * 3 * MB // 2)
            with begin(http, "POST /v1/completions", length, 3 * MB // 2) as third:
                assert third.recv(12) == b"HTTP/1.1 429"
            refusal = http.post("/predict", content=large)
            assert refusal.status_code == 429 and f"{4 * MB} bytes (max_open_body_bytes)" in refusal.text
            assert http.post("/predict", json=HI).status_code == 200
            assert metric(http, "open_body_bytes") == 3 * MB
        wait_until(lambda: metric(http, "open_body_bytes") == 0)
        assert http.post("/predict", content=large).status_code == 200


def test_a_body_counts_until_its_request_ends(serve):
    endless = {"inputs": "~", "parameters": {"chat": False, "max_new_tokens": 30000}}
    with serve(max_open_body_bytes=1) as http:  # one body of the largest size always fits
        for content in (b"{", b"{}", b"[" + PADDING):
            assert http.post("/predict", content=content).status_code == 422
        with post_unread(http.url, "/predict", endless):
            wait_until(lambda: metric(http, "running") == 1)
            assert metric(http, "open_body_bytes") > len(json.dumps(endless))
        wait_until(lambda: metric(http, "open_body_bytes") == metric(http, "open_requests") == 0)


@pytest.mark.parametrize("line", ["POST /v1/completions", "POST /admin/jobs/tokenize", "PUT /admin/files/stalled.txt"])
def test_a_body_that_stalls_gets_408_and_loses_its_connection(serve, line):
    with serve(body_timeout_seconds=0.2) as http, begin(http, line, 2 * MB, MB) as connection:
        reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 408") and b"0.2 seconds (body_timeout_seconds)" in reply
        assert metric(http, "open_body_bytes") == 0
        assert not list(http.gateway.settings.data_dir.glob("*stalled*"))


@pytest.mark.parametrize(("piece", "status"), [(1, 408), (2**15, 200)], ids=["trickle", "steady"])
def test_a_slow_body_may_outlast_the_timeout_unless_it_trickles(serve, piece, status):
    end = json.dumps(HI).encode()
    with serve(body_timeout_seconds=1) as http, begin(http, "POST /predict", 30 * piece + len(end), 0) as connection:
        for _ in range(30):
            time.sleep(0.05)
            if metric(http, "requests_total", status="408"):
                break
            connection.sendall(b" " * piece)
        else:
            connection.sendall(end)
        assert connection.recv(12) == f"HTTP/1.1 {status}".encode()


_TEXTS = st.text(st.characters() | st.sampled_from('"\\\n[]{},🦜語\ud83d'))
_DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXTS | st.lists(st.integers(0, 9999)),
    lambda values: st.lists(values) | st.dictionaries(_TEXTS, values),
    max_leaves=8,
)


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth_of, children), default=0)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(_DOCUMENTS, st.booleans())
def test_nesting_is_measured_exactly_whatever_the_strings_hold(document, escaped):
    content = json.dumps([document], ensure_ascii=escaped).encode(errors="surrogatepass")
    json_body._parsed_bytes(content, depth_of([document]))
    with pytest.raises(TooLarge, match="nested"):
        json_body._parsed_bytes(content, depth_of(document))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_body_is_read_in_any_of_jsons_encodings(scripted, encoding):
    body = {"prompt": '🦜\\"[語' * 100}
    content = (json.dumps(body, ensure_ascii=False) + PADDING.decode()).encode(encoding)
    assert scripted.post("/tokenize", content=content).json() == scripted.post("/tokenize", json=body).json()


def test_a_body_counts_as_what_it_becomes_once_parsed(serve):
    ids = {"inputs": [[500] * 20_000] * 2, "parameters": {"max_new_tokens": 9000, "ignore_eos": True}}
    assert len(json.dumps(ids)) < LARGE_BYTES
    with serve(max_body_bytes=2 * MB, max_open_body_bytes=3 * MB) as http, post_unread(http.url, "/predict", ids):
        wait_until(lambda: metric(http, "open_body_bytes") > MB)
        assert http.post("/predict", json=ids).status_code == 429
        assert http.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
