"""Ten times the queue limit, and readers that stall: python -m tests.faults.overload"""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil

from tests.server.serving import metric, post_unread, wait_until
from tests.support.servers import serve

# The penalty holds off the end token, which the prompt contains, so that the queue stays full meanwhile.
LONG = {"inputs": "Write a long story.", "parameters": {"max_new_tokens": 128, "repetition_penalty": 5}}


def flood(url, requests, callers):
    """Each request has a connection of its own. Returns (status, seconds) for each."""
    address, content = urlsplit(url), json.dumps(LONG)

    def one(_):
        connection, started = HTTPConnection(address.hostname, address.port, timeout=600), time.perf_counter()
        connection.request("POST", "/predict", content)
        response = connection.getresponse()
        response.read()
        connection.close()
        return response.status, time.perf_counter() - started

    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(one, range(requests)))


def stalled_readers_mb(server, http, readers):
    """What the server holds for streams of about 6 MB each whose callers read nothing."""
    process = psutil.Process(server.process.pid)
    body = {"prompt": "-" * 24_000, "n": 256, "echo": True, "max_tokens": 1, "stream": True}
    http.post("/v1/completions", json=body).raise_for_status()
    before, generated = process.memory_info().rss, metric(http, "generated_tokens_total")
    with ExitStack() as sockets:
        for _ in range(readers):
            sockets.enter_context(post_unread(server.url, "/v1/completions", body))
        wait_until(lambda: metric(http, "generated_tokens_total") == generated + 256 * readers, 600)
        http.post("/predict", json={"inputs": "Hi", "parameters": {"max_new_tokens": 2}}).raise_for_status()
        return (process.memory_info().rss - before) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `lasttoken serve`.")
    parser.add_argument("--max-queue", type=int, default=32)
    options, flags = parser.parse_known_args()
    limit = options.max_queue
    with serve("--max-queue", limit, *flags) as server, httpx.Client(base_url=server.url, timeout=600) as http:
        for name, callers in (("all at once", 10 * limit), ("32 at a time", limit + 32)):
            results = flood(server.url, 10 * limit, callers)
            refused = [1000 * seconds for status, seconds in results if status == 429]
            median, worst = np.percentile(refused, [50, 100])
            print(f"{name}: {dict(Counter(s for s, _ in results))}; 429 in {median:.0f} ms, at worst {worst:.0f} ms")
        print(f"4 stalled readers: {stalled_readers_mb(server, http, 4):.0f} MB")


if __name__ == "__main__":
    main()
