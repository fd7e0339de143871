import time
from collections import Counter

import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.core.settings import Settings
from lasttoken.upstream.address import read_addresses
from lasttoken.upstream.client import Reply, UpstreamFailed, upstream
from tests.support.upstreams import DRIP, STALL, completion, mock_upstream


def asking(text):
    return [{"role": "user", "content": text}]


def said(body):
    return body["messages"][-1]["content"]


def client(mock, **settings):
    return upstream("mock", Settings(upstream=[mock.entry()], **settings))


def test_a_call_has_the_model_the_options_and_the_key(monkeypatch):
    monkeypatch.setenv("LASTTOKEN_UPSTREAM_MOCK_KEY", "secret")
    with mock_upstream(lambda _: completion("Lima", "length")) as mock:
        assert client(mock).submit(asking("Peru?"), max_tokens=3, stop=None).result() == Reply("Lima", True, 7, 3)
    assert mock.requests == [{"model": "some-model", "messages": asking("Peru?"), "max_tokens": 3, "stream": False}]
    assert mock.keys == ["Bearer secret"]


def test_an_abstention_is_no_answer():
    reply = completion("I don't know.")
    reply["choices"][0] |= {"reason": "unsure", "answer_id": "a"}
    with mock_upstream(lambda _: reply) as mock:
        assert client(mock).submit(asking("Peru?")).result().text == ""


def test_a_rate_limit_and_a_passing_fault_are_waited_out():
    replies = iter([(429, {"retry-after": "0.3"}, b""), (502, {}, b"<html>"), "Lima"])
    with mock_upstream(lambda _: next(replies)) as mock:
        assert client(mock).submit(asking("Peru?")).result().text == "Lima"


@pytest.mark.parametrize(
    ("reply", "message", "calls"),
    [
        (STALL, "no answer in 1 seconds", 1),
        (DRIP, "no answer in 1 seconds", 1),
        (b"<html>", "not a chat completion", 3),
        ({"choices": [{"message": {"content": 5}}]}, "not a chat completion", 3),
        (b" " * 2**24, "sent over", 1),
        ((429, {"retry-after": "3600"}, b""), "answered 429", 1),
        ((401, {}, {"error": {"message": "bad key sec***"}}), "check LASTTOKEN_UPSTREAM_MOCK_KEY$", 1),
        ((307, {"location": "/elsewhere"}, b""), "answered 307", 1),
        ((400, {}, {"error": {"message": "too long"}}), "400: 'too long'", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failure_is_bounded_and_names_its_cause(reply, message, calls):
    with mock_upstream(lambda _: reply) as mock, pytest.raises(UpstreamFailed, match=message) as failure:
        client(mock, upstream_timeout_seconds=1 if reply in (STALL, DRIP) else 60).submit(asking("Peru?")).result()
    assert len(mock.requests) == calls and "127.0.0.1" not in str(failure.value)


def test_calls_in_flight_are_capped_across_callers():
    with mock_upstream(lambda body: time.sleep(0.05) or said(body)) as mock:
        calls = [client(mock, upstream_concurrency=3).submit(asking(str(number))) for number in range(12)]
        assert [call.result().text for call in calls] == list(map(str, range(12)))
    assert 1 < mock.most_in_flight <= 3


def test_after_a_failure_no_answer_is_paid_for_twice(tmp_path):
    questions = [asking(str(number % 20)) for number in range(30)]
    with mock_upstream(lambda body: (402, {}, b"") if said(body) == "11" else said(body)) as mock:
        with pytest.raises(UpstreamFailed, match="402"):
            client(mock).ask_all(questions, tmp_path / "receipts")
        mock.respond = lambda body: (400, {}, b"") if said(body) == "11" else said(body)
        replies = client(mock).ask_all(questions, tmp_path / "receipts")
    assert [reply and reply.text for reply in replies] == [None if n == 11 else str(n % 20) for n in range(30)]
    assert Counter(map(said, mock.requests)) == {str(number): 1 + (number == 11) for number in range(20)}


def test_names_and_entries():
    (address,) = read_addresses(["big=answer:facts@0.9@http://127.0.0.1:9/v1/"]).values()
    assert (address.model, address.url) == ("answer:facts@0.9", "http://127.0.0.1:9/v1")
    for entries, message in [
        (["http://127.0.0.1:9/v1"], "NAME=MODEL@URL"),
        (["a=m@http://me:secret@127.0.0.1:9"], "in LASTTOKEN_UPSTREAM_A_KEY"),
        (["a=m@http://127.0.0.1:9", "A=n@http://127.0.0.1:9"], "twice"),
        (["local=m@http://127.0.0.1:9"], "own model"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            read_addresses(entries)
    with pytest.raises(InvalidInput, match="no upstream is named"):
        upstream("http://127.0.0.1:9/v1", Settings())
