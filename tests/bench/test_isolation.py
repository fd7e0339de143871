import math
import os
import subprocess
import sys
import time

import psutil

from bench.isolation import run_isolated
from bench.memory import peak_rss


def raises():
    yield {"kind": "first"}
    raise ValueError("no\nluck")


def dies():
    yield {"kind": "first"}
    os._exit(7)


def hangs():
    yield {"child": subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid}
    time.sleep(600)


def echoes():
    heard = yield {"kind": "ready"}
    yield {"heard": heard}


def test_a_part_hears_what_is_sent():
    records = run_isolated(echoes, 120, math.inf)
    assert [next(records), records.send("answers"), *records] == [{"kind": "ready"}, {"heard": "answers"}]


def test_results_before_a_failure_are_kept():
    for part, reason in [(raises, "ValueError: no luck"), (dies, "its process died with exit code 7")]:
        assert list(run_isolated(part, 120, math.inf)) == [{"kind": "first"}, {"kind": "failure", "reason": reason}]


def test_a_silent_part_is_given_up():
    assert list(run_isolated(hangs, 0.001, math.inf)) == [{"kind": "failure", "reason": "no result for 0.001 s"}]
    assert next(run_isolated(hangs, 120, time.monotonic()))["reason"] == "the time limit was reached"


def test_a_part_ends_with_the_servers_it_started():
    records = run_isolated(hangs, 120, math.inf)
    child = psutil.Process(next(records)["child"])
    records.close()
    deadline = time.monotonic() + 60
    while peak_rss(child.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert peak_rss(child.pid) == 0


def test_peak_rss_remembers_memory_that_was_freed():
    script = "b'x' * 100_000_000; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert psutil.Process(process.pid).memory_info().rss < 100e6 < peak_rss(process.pid)
        process.communicate(b"\n")
