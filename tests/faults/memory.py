"""A server's peak RSS under the largest requests, over its idle RSS: python -m tests.faults.memory"""

import argparse
import json
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import httpx
from transformers import AutoTokenizer

from tests.server.serving import metric, wait_until
from tests.support.models import SMOL, save_tiny
from tests.support.servers import serve

SIZE, ALLOWED_MB = 60 * 10**6, 500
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
        http.post("/predict", json={"inputs": "Hi", "parameters": {"max_new_tokens": 1}}).raise_for_status()
        return counted(connection.recv(12)[-3:].decode() for connection in connections)


def post(http, body, path="/predict", callers=1, escaped=True):
    content = json.dumps(body, ensure_ascii=escaped, separators=(",", ":")).encode()
    with ThreadPoolExecutor(callers) as pool:
        started = time.monotonic()
        statuses = counted(pool.map(lambda _: http.post(path, content=content).status_code, range(callers)))
    return f"{statuses} in {time.monotonic() - started:.1f} s"


def begin(http, body):
    """More work than there is time for: the caller leaves once it runs."""
    steps = metric(http, "steps_total")
    with http.stream("POST", "/predict", json=body | {"stream": True}) as response:
        response.raise_for_status()
        wait_until(lambda: metric(http, "steps_total") > steps + 1)
    return "accepted"


def cases():
    prompts = [[*range(1000 + row, 33_000 + row)] for row in range(64)]
    many_rows = {"inputs": prompts, "parameters": {"n": 256, "temperature": 1, "max_new_tokens": 1}}
    chat = {"messages": [{"role": "user", "content": TEXT}]}
    cut = {"mode": "embed", "max_length": 512}
    ids = [[*range(10_000, 11_200)]] * 8000 + [[10**9]]
    return {
        "64 stalled uploads of 60 MB": partial(stall, callers=64),
        "64 prompts of 32,000 ids, `n` 256": partial(begin, body=many_rows),
        "A text of 60 MB": partial(post, body={"inputs": TEXT}),
        "The same as a chat message": partial(post, body=chat, path="/v1/chat/completions"),
        "The same with an emoji": partial(post, body={"inputs": TEXT + "🦜"}, escaped=False),
        "The same text to embed, which cuts it": partial(post, body={"inputs": TEXT, "parameters": cut}),
        "8 texts of 60 MB at once": partial(post, body={"inputs": TEXT}, callers=8),
        "A million unknown fields": partial(post, body=dict.fromkeys(map(str, range(10**6)), 0)),
        "58 MB of token ids, the last one bad": partial(post, body={"inputs": ids, "parameters": {"mode": "embed"}}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Linux only. Other flags go to `lasttoken serve`.")
    _, flags = parser.parse_known_args()
    with ExitStack() as stack:
        # The model is not the subject: a tiny one with a real tokenizer and a long context.
        folder, tokenizer = Path(stack.enter_context(TemporaryDirectory())), AutoTokenizer.from_pretrained(SMOL)
        save_tiny(folder, "llama", tokenizer, max_position_embeddings=32768, vocab_size=len(tokenizer))
        server = stack.enter_context(serve("--model", folder, *flags))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=600))
        process = Path("/proc", str(server.process.pid))

        def megabytes(name):
            return int(re.search(rf"{name}:\s*(\d+)", (process / "status").read_text())[1]) * 1024 / 1e6

        http.post("/predict", json={"inputs": "Hi", "parameters": {"max_new_tokens": 2}}).raise_for_status()
        idle, worst = megabytes("VmRSS"), 0
        print(f"Idle: {idle:,.0f} MB\n| Load | Replies | Peak over idle, MB | Afterwards |\n{'| --- ' * 4}|")
        for name, case in cases().items():
            (process / "clear_refs").write_text("5")  # the peak starts afresh
            replies = case(http)
            wait_until(lambda: metric(http, "open_body_bytes") == metric(http, "running") == 0)
            peak, after = megabytes("VmHWM") - idle, megabytes("VmRSS") - idle
            print(f"| {name} | {replies} | {peak:.0f} | {after:.0f} |", flush=True)
            worst = max(worst, peak)
    raise SystemExit(worst > ALLOWED_MB)


if __name__ == "__main__":
    main()
