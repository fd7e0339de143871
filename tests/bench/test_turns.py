import math
import time

from bench.plan import Plan
from bench.turns import take_turns

PLAN = Plan(workloads=("answers", "embed"), rounds=3, repeat_under=60)


def contender(seconds=1, dies_at=None):
    record = {"kind": "ready"}
    while asked := (yield record):
        record = {"kind": "speed", "workload": asked, "runs": [{"seconds": seconds}]}
        if asked == dies_at:
            record = {"kind": "failure", "reason": "died"}


def turns(deadline=math.inf, **contenders):
    return "".join(record["part"] for record in take_turns(contenders, PLAN, deadline))


def test_each_round_reverses_the_order():
    assert turns(a=contender(), b=contender(), c=contender()) == "abccbaabc" * 2


def test_a_slow_contender_runs_once_and_a_dead_one_no_more():
    assert turns(a=contender(), b=contender(seconds=61), c=contender(dies_at="answers")) == "abcaa" + "abaa"


def test_a_round_that_would_take_another_workloads_time_is_left_out():
    assert turns(time.monotonic() + 1000, **{name: contender(seconds=59) for name in "abcdefghi"}) == (
        "abcdefghi" + "abcdefghi" + "ihgfedcba" + "abcdefghi"
    )
