"""A server's peak RSS under the largest requests, beside one-token ones: python -m tests.faults.memory"""

import argparse
import json
import re
import select
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import httpx
import psutil
from transformers import AutoTokenizer

from tests.server.serving import metric, post_unread, wait_until
from tests.server.two_levels import write_two_levels
from tests.support.models import SMOL, save_tiny
from tests.support.servers import serve

SIZE, ALLOWED_MB, KILLED_AT_MB = 60 * 10**6, 500, 2000
ONE_TOKEN = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
TEXT = "The quick brown fox jumps over the lazy dog.\n" * (SIZE // 46)


def counted(statuses):
    return ", ".join(f"{count} of {status}" for status, count in sorted(Counter(statuses).items()))


def stall(http, callers):
    """Each sends all but the end of its body, and waits for what the server says."""
    address, megabyte = urlsplit(str(http.base_url)), b" " * 10**6
    with ExitStack() as sockets, ThreadPoolExecutor(callers) as pool:

        def send(_):
            connection = sockets.enter_context(socket.create_connection((address.hostname, address.port), 600))
            connection.sendall(f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {SIZE}\r\n\r\n".encode())
            with suppress(ConnectionError):
                for _ in range(SIZE // len(megabyte) - 1):
                    connection.sendall(megabyte)
            return connection

        connections = list(pool.map(send, range(callers)))
        return counted(connection.recv(12)[-3:].decode() for connection in connections)


def post(http, body, path="/predict", callers=1, escaped=True):
    content = json.dumps(body, ensure_ascii=escaped, separators=(",", ":")).encode()
    with ThreadPoolExecutor(callers) as pool:
        started = time.monotonic()
        statuses = counted(pool.map(lambda _: http.post(path, content=content).status_code, range(callers)))
    return f"{statuses} in {time.monotonic() - started:.1f} s"


def unread(http, body, path="/predict", callers=4, seconds=8, after_a_reply=False):
    """The callers stay and read nothing, and then leave."""
    with ExitStack() as sockets:
        connections = [sockets.enter_context(post_unread(str(http.base_url), path, body)) for _ in range(callers)]
        select.select(connections, [], [], 60 * after_a_reply)
        time.sleep(seconds)
        return counted(status_so_far(connection) for connection in connections)


def together(*loads_and_http):
    *loads, http = loads_and_http
    with ThreadPoolExecutor() as pool:
        return "; ".join(pool.map(lambda load: load(http), loads))


def status_so_far(connection):
    try:
        return connection.recv(12, socket.MSG_DONTWAIT)[-3:].decode()
    except BlockingIOError:
        return "no reply yet"


def under(schema):
    return {
        "inputs": "Hi",
        "parameters": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    }


def cases():
    prompts = [[*range(1000 + row, 33_000 + row)] for row in range(64)]
    many_rows = {"inputs": prompts, "parameters": {"n": 256, "temperature": 1, "max_new_tokens": 1}}
    chat = {"messages": [{"role": "user", "content": TEXT}]}
    cut = {"mode": "embed", "max_length": 512}
    ids = {"inputs": [[*range(10_000, 11_200)]] * 3400 + [[10**9]], "parameters": {"mode": "embed"}}
    turns = {"messages": [{"role": "user", "content": "Hi"}] * 100_000}
    states = {"inputs": [[*range(100, 600)]] * 100, "parameters": {"mode": "embed", "position": "all", "layers": [0]}}
    echo = {"prompt": [[*range(100, 600)]] * 8, "echo": True, "logprobs": 20, "n": 256, "max_tokens": 1}
    listed = {"messages": turns["messages"][:1], "logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 32}
    deciding = {"mode": "answer", "verifier": "quiz", "n": 28, "temperature": 1, "position": "all", "layers": [0, 1]}
    patterns = {"allOf": [{"type": "string", "pattern": f"a{number}"} for number in range(30)]}
    repeats = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    return {
        "64 stalled uploads of 60 MB": partial(stall, callers=64),
        "4 times 64 prompts of 32,000 ids, `n` 256": partial(unread, body=many_rows, seconds=5),
        "64 short prompts, `n` 256": partial(
            unread, body=many_rows | {"inputs": ["Hi"] * 64}, callers=1, after_a_reply=True, seconds=0
        ),
        "A text of 60 MB": partial(post, body={"inputs": TEXT}),
        "The same as a chat message": partial(post, body=chat, path="/v1/chat/completions"),
        "The same with an emoji": partial(post, body={"inputs": TEXT + "🦜"}, escaped=False),
        "The same text to embed, which cuts it": partial(post, body={"inputs": TEXT, "parameters": cut}),
        "8 texts of 60 MB at once": partial(post, body={"inputs": TEXT}, callers=8),
        "A million unknown fields": partial(post, body=dict.fromkeys(map(str, range(10**6)), 0)),
        "8 texts of 60 MB with an emoji": partial(post, body={"inputs": TEXT + "🦜"}, callers=8),
        "4 times 4 million token ids, the last one bad": partial(post, body=ids, callers=4),
        "4 chats of 100,000 messages": partial(post, body=turns, path="/v1/chat/completions", callers=4),
        "8 replies of 100,000 states, not read": partial(unread, body=states, callers=8, after_a_reply=True),
        "`echo` with 20 logprobs, `n` 256": partial(post, body=echo, path="/v1/completions"),
        "8 chats with 20 logprobs, `n` 128, not read": partial(
            unread, body=listed, after_a_reply=True, path="/v1/chat/completions", callers=8
        ),
        "16 texts of 1 MB to tokenize, not read": partial(
            unread, body={"prompt": TEXT[: 2**20]}, path="/tokenize", callers=16
        ),
        "A million digits to tokenize": partial(post, body={"prompt": "7" * 2**20}, path="/tokenize"),
        "Answer mode: 64 questions, `n` 28, every state": partial(
            unread, body={"inputs": ["Why?"] * 64, "parameters": deciding}, seconds=5
        ),
        "7 schemas of 30 patterns": partial(unread, body=under(patterns), callers=7),
        "6 schemas of nested repeats": partial(unread, body=under(repeats), callers=6),
        "Unread states, large texts and schemas together": partial(
            together,
            partial(unread, body=states, callers=8, after_a_reply=True),
            partial(post, body={"inputs": TEXT + "🦜"}, callers=4),
            partial(unread, body=under(patterns), callers=7),
        ),
    }


def measure(wanted, *flags):
    """For each `wanted` case: its name, replies, peak and lasting MB, and the slowest one-token request."""
    with ExitStack() as stack:
        # The model is not the subject: a tiny one with a real tokenizer and a long context.
        # The KV store has its size from the start, but counts in RSS only once it is written, so it is kept small.
        folder, tokenizer = Path(stack.enter_context(TemporaryDirectory())), AutoTokenizer.from_pretrained(SMOL)
        save_tiny(folder, "llama", tokenizer, max_position_embeddings=32768, vocab_size=len(tokenizer))
        server = stack.enter_context(serve("--model", folder, "--kv-cache-mb", 80, *flags))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120))
        process = psutil.Process(server.process.pid)

        def megabytes(name):
            return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6

        def probe(ended):
            waits = []
            while not waits or not ended.wait(0.2):
                waits.append(http.post("/predict", json=ONE_TOKEN).raise_for_status().elapsed.total_seconds())
            return max(waits)

        def watch(ended):
            """The peak with the processes that compile schemas."""
            peak = 0
            while not ended.wait(0.05):
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())) / 1e6)
                if peak > idle + KILLED_AT_MB:
                    process.kill()
            return peak

        write_two_levels(server.folder / "data" / "verifiers" / "quiz", http.post("/predict", json=ONE_TOKEN).json())
        idle = megabytes("VmRSS")
        for name, case in cases().items():
            if re.search(wanted, name):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the peak starts afresh
                with ThreadPoolExecutor() as pool, ExitStack() as at_end:
                    at_end.callback((ended := threading.Event()).set)
                    slowest, watched = pool.submit(probe, ended), pool.submit(watch, ended)
                    replies = case(http)
                    wait_until(lambda: metric(http, "open_body_bytes") == metric(http, "open_reply_bytes") == 0, 60)
                peak = max(megabytes("VmHWM"), watched.result())
                yield name, replies, peak - idle, megabytes("VmRSS") - idle, slowest.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Linux only. Other flags go to `lasttoken serve`.")
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    given, flags = parser.parse_known_args()
    print(f"| Load | Replies | Peak over idle, MB | Afterwards | Slowest one-token request, s |\n{'| --- ' * 5}|")
    worst = 0
    for name, replies, peak, after, slowest in measure(given.only, *flags):
        print(f"| {name} | {replies} | {peak:.0f} | {after:.0f} | {slowest:.1f} |", flush=True)
        worst = max(worst, peak)
    raise SystemExit(worst > ALLOWED_MB)


if __name__ == "__main__":
    main()
