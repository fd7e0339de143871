"""Many clients of every manner against one server and its job: python -m tests.faults.soak [--seconds 900]"""

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import httpx
import numpy as np
import psutil

from tests.server.serving import events, metric, post_unread, wait_until
from tests.support.admin import AdminClient
from tests.support.servers import serve

WORDS = "the a river stone seven cats walked under quiet bridge why how café 日本 🙂 counts and".split()  # noqa: SIM905
BAD_BODIES = [
    b'{"inputs": ',
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"inputs": []}',
    b'{"inputs": "\\ud800"}',
    b'{"inputs": [[99999999]]}',
    b'{"inputs": "a", "parameters": {"temperature": NaN}}',
    b'{"inputs": "a", "parameters": {"n": 100000}}',
]
HANG_SECONDS = 300
TOLERANCE = 1e-3


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    replies: list = field(default_factory=list)  # (body, reply)
    rss_mb: list = field(default_factory=list)  # (seconds, MB)
    slowest_seconds: float = 0
    compared: int = 0
    largest_difference: float = 0
    preemptions: float = 0
    job_rows: int = 0


def text(draw):
    """Half open alike, so that prefixes are shared."""
    opening = " ".join(WORDS) if draw.random() < 0.5 else ""
    return opening + " ".join(draw.choices(WORDS, k=draw.randint(1, 25)))


def body_for(draw, mode):
    parameters = {"mode": mode, "position": draw.choice(["final", "text", "prompt"]), "layers": [draw.randint(0, 2)]}
    if mode == "generate":
        parameters |= {
            "max_new_tokens": draw.randint(1, 24),
            "n": draw.choice([1, 1, 3]),
            "stop": draw.choice([[], "e"]),
        }
        parameters |= {"temperature": draw.choice([0, 0.8]), "seed": draw.randrange(2**32)}
    return {"inputs": [text(draw) for _ in range(draw.choice([1, 1, 2]))], "parameters": parameters}


def act(http, url, draw, manner, report):
    """One request. Returns its status, if it waited for one."""
    body = body_for(draw, "embed" if manner == "embed" else "generate")
    if manner == "leave":
        body["parameters"]["max_new_tokens"] = 2000
        with post_unread(url, "/predict", body | {"stream": draw.random() < 0.5}):
            time.sleep(draw.random() * 2)
        return None
    if manner == "bad":
        return http.post(
            draw.choice(["/predict", "/embed", "/v1/completions"]), content=draw.choice(BAD_BODIES)
        ).status_code
    if manner == "chat":
        messages = [{"role": "user", "content": text(draw)}]
        response = http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 12, "stream": True})
        assert events(response)[-1] == "[DONE]"
        return response.status_code
    response = http.post("/predict", json=body | {"stream": manner == "stream"})
    if manner == "stream":
        stream = events(response)
        reply = stream[-1]
        for row, generated in enumerate(reply["generated"]):
            assert "".join(event["token"]["text"] for event in stream if event["index"] == row) == generated
    else:
        reply = response.raise_for_status().json()
    report.replies.append((body, {"generated": reply.get("generated"), "hidden": np.float32(reply["hidden"])}))
    return response.status_code


def client(url, seed, deadline, report):
    draw = random.Random(seed)
    with httpx.Client(base_url=url, timeout=HANG_SECONDS, trust_env=False, verify=False) as http:
        while (started := time.monotonic()) < deadline:
            manner = draw.choice(["generate", "generate", "embed", "stream", "chat", "bad", "leave"])
            try:
                status = act(http, url, draw, manner, report)
                assert status is None or status // 100 == (4 if manner == "bad" else 2), status
                report.outcomes[manner] += 1
            except Exception as error:
                report.faults.append(f"{manner}: {error!r}")
            report.slowest_seconds = max(report.slowest_seconds, time.monotonic() - started)


def start_job(admin):
    """More work than the soak lasts."""
    draw = random.Random(0)
    rows = (json.dumps({"question": text(draw), "answers": ["river"]}) for _ in range(50_000))
    admin.put("/files/questions.jsonl", content="\n".join(rows)).raise_for_status()
    job = admin.submit("collect", input_file="questions.jsonl", output="store", n=2, max_new_tokens=8, trial=False)
    admin.wait_until(job, lambda status: (status["progress"] or {}).get("done"))
    return job


def compare_with_solo(http, admin, report, count):
    for body, loaded in random.Random(0).sample(report.replies, min(count, len(report.replies))):
        admin.delete("/cache").raise_for_status()
        solo = http.post("/predict", json=body).raise_for_status().json()
        difference = float(np.abs(loaded["hidden"] - np.float32(solo["hidden"])).max())
        report.compared += 1
        report.largest_difference = max(report.largest_difference, difference)
        if solo.get("generated") != loaded["generated"] or difference > TOLERANCE:
            report.faults.append(f"differs from its solo result by {difference}: {body}")


def soak(seconds, clients, *flags, seed=0, compared=100):
    report = Report()
    with (
        serve("--dtype", "float32", *flags) as server,
        AdminClient(server) as admin,
        httpx.Client(base_url=server.url, timeout=HANG_SECONDS, trust_env=False) as http,
    ):
        job, process, started = start_job(admin), psutil.Process(server.process.pid), time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            running = [
                pool.submit(client, server.url, f"{seed}-{n}", started + seconds, report) for n in range(clients)
            ]
            while wait(running, timeout=5).not_done:
                report.rss_mb.append((time.monotonic() - started, process.memory_info().rss / 1e6))
                if http.get("/health").status_code != 200:
                    report.faults.append("/health failed")
        status = admin.job(job)
        report.job_rows = status["progress"]["done"]
        if status["state"] != "running":
            report.faults.append(f"the job stopped: {status}")
        admin.post(f"/jobs/{job}/cancel")
        wait_until(lambda: not any(metric(http, name) for name in ("kv_used_tokens", "running", "open_requests")))
        report.preemptions = metric(http, "preemptions_total")
        compare_with_solo(http, admin, report, compared)
        report.faults += [line for line in server.log().splitlines() if "Traceback" in line or " ERROR " in line]
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `lasttoken serve`.")
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    report = soak(options.seconds, options.clients, *flags, seed=options.seed)
    if settled := [megabytes for at, megabytes in report.rss_mb if at >= 180]:
        print(f"RSS, MB: {settled[0]:.0f} at minute three, then {min(settled):.0f} to {max(settled):.0f}")
        if max(abs(megabytes / settled[0] - 1) for megabytes in settled) > 0.1:
            report.faults.append("RSS moved by more than 10% after minute three")
    print(f"Requests: {dict(report.outcomes)}; the slowest took {report.slowest_seconds:.0f} s")
    print(f"Preemptions: {report.preemptions:.0f}; the job did {report.job_rows} rows")
    print(f"{report.compared} replies sent again alone: largest difference {report.largest_difference:.1e}")
    raise SystemExit("\n".join(report.faults[:20]) or None)


if __name__ == "__main__":
    main()
