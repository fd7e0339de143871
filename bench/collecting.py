"""A collect job beside the engine's own throughput, and a live request beside the job: python -m bench.collecting"""

import argparse
import json
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from lasttoken.client import Client
from lasttoken.core.settings import DEFAULT_MODEL

from .machine import describe_machine
from .questions import Question, made_up_questions, read_questions
from .servers import Server, lasttoken_server

POLL_SECONDS = 0.1
SAMPLING = {"n": 8, "max_new_tokens": 48, "temperature": 0.8}
_JOB = SAMPLING | {"layers": [], "trial": False, "grading": "contains"}  # the same work as the engine is timed on
_live_numbers = count(1000)


def timed(server: Server, inputs: Any, **parameters: Any) -> tuple[float, dict[str, Any]]:
    started = time.perf_counter()
    reply = server.http.post("/predict", json={"inputs": inputs, "parameters": {"encoding": "base64", **parameters}})
    return time.perf_counter() - started, reply.raise_for_status().json()


def live_seconds(server: Server) -> float:
    return timed(server, f"Tell me a story about the number {next(_live_numbers)}.", max_new_tokens=8)[0]


def engine_rate(server: Server, mode: str, rows: list[Question]) -> float:
    """One request that holds every row, and asks for what a store keeps."""
    server.clear_prefix_cache()
    own = SAMPLING if mode == "generate" else {"mode": "embed", "answers": [row.answer for row in rows]}
    seconds, reply = timed(server, [row.question for row in rows], logprobs=True, return_prompt_state=True, **own)
    return sum(map(len, reply["logprobs"])) / seconds


def run_job(server: Server, mode: str, rows: list[Question], beside: Callable[[dict[str, Any]], bool]) -> float | None:
    """Tokens a second from submission to the end, the worker's start included; None if `beside` stopped it."""
    lines = [json.dumps({**vars(row), "answers": row.answer, "label": 1}) for row in rows]
    key = {"Authorization": f"Bearer {server.admin_key}"}
    name = f"{mode}-{next(_live_numbers)}"
    server.http.put(f"/admin/files/{name}.jsonl", content="\n".join(lines), headers=key).raise_for_status()
    server.clear_prefix_cache()
    admin = Client(server.url, api_key=server.admin_key)
    started = time.perf_counter()
    job = admin.post("/admin/jobs/collect", {"input_file": f"{name}.jsonl", "output": name, "mode": mode, **_JOB})
    while (job := admin.get(f"/admin/jobs/{job['id']}"))["state"] in ("queued", "running"):
        if not beside(job):
            admin.post(f"/admin/jobs/{job['id']}/cancel")
            return None
        time.sleep(POLL_SECONDS)
    if job["state"] != "succeeded":
        raise SystemExit(f"The job failed: {job['error']}")
    return job["report"]["tokens"] / (time.perf_counter() - started)


def live_beside_job(server: Server, mode: str, rows: list[Question], probes: int) -> list[float]:
    waits: list[float] = []

    def probe(job: dict[str, Any]) -> bool:
        if (job["progress"] or {}).get("total"):
            waits.append(live_seconds(server))
        return len(waits) < probes

    run_job(server, mode, rows, probe)
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with question and answer; default: made-up word problems")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--scale", type=float, default=1, help="of 64 questions to answer 8 times, and 320 to embed")
    parser.add_argument("--probes", type=int, default=15, help="live requests beside each job")
    options = parser.parse_args()
    rows = read_questions(options.data) if options.data else made_up_questions()
    print(describe_machine(), f"Questions: {options.data.name if options.data else 'made up'}")
    with lasttoken_server("--model", options.model) as server:
        info = server.http.get("/info").json()
        engine_rate(server, "generate", rows[-2:])  # warms up
        idle = median(live_seconds(server) for _ in range(5))
        chunk_ids = [[first] * info["limits"]["max_batch_tokens"] for first in range(100, 103)]
        chunk = median(timed(server, [ids], mode="embed")[0] for ids in chunk_ids)
        print(f"{info['dtype']}; idle {1000 * idle:.0f} ms, a chunk {1000 * chunk:.0f} ms, so a live request may take")
        print(f"{1000 * (3 * idle + chunk):.0f} ms")
        print("| Rows | Engine, tokens/s | Job, tokens/s | Share | Live median, ms | Live worst, ms |")
        print("| --- " * 6 + "|")
        for mode, size in (("generate", 64), ("embed", 320)):
            some = rows[: round(size * options.scale)]
            engine, job = engine_rate(server, mode, some), run_job(server, mode, some, lambda _: True) or 0
            waits = live_beside_job(server, mode, rows, options.probes)
            live = f"{1000 * median(waits):.0f} | {1000 * max(waits):.0f}"
            print(f"| {mode} | {engine:.0f} | {job:.0f} | {job / engine:.0%} | {live} |", flush=True)


if __name__ == "__main__":
    main()
