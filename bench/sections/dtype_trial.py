"""Settles the precision of the transformers contenders: emulated bfloat16 is several times slower."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from ..contenders.scripts import Baseline
from ..plan import Inputs, Record


def measure(inputs: Inputs) -> Iterator[Record]:
    trial = inputs.workloads["answers"].warm_up
    assert trial
    seconds = {}
    for dtype in ("float32", "bfloat16"):
        baseline = Baseline(replace(inputs.plan, stock_dtype=dtype), ExitStack())
        baseline.run(replace(trial, max_new_tokens=2))
        started = time.perf_counter()
        baseline.run(trial)
        seconds[dtype] = time.perf_counter() - started
    yield {"kind": "dtype-trial", "faster": min(seconds, key=seconds.__getitem__), **seconds}
