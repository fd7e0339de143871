import os
import time

import numba
import numpy as np
import pytest

from lasttoken.engine.local.kernels.cpu.team import claim, entry_point

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the kernels are for x86")
_sleep = numba.types.ExternalFunction("usleep", numba.int32(numba.int32))


@entry_point
def relay(member, work):
    """Each phase has one slow part, which needs the phase before it."""
    counts, present, microseconds = work
    present[member.number] = 1
    for phase in range(1, len(counts)):
        for _ in claim(member, 1):
            _sleep(numba.int32(microseconds))
            counts[phase] = counts[phase - 1] + 1


@pytest.mark.parametrize(("phases", "microseconds"), [(3, 200_000), (1000, 100)])
def test_waiting_threads_sleep_and_none_misses_its_wake_up(phases, microseconds):
    counts, present = np.zeros(phases + 1, np.int64), np.zeros(3, np.int64)
    relay(1, (counts[:1], present, 0))
    before = time.process_time()
    relay(3, (counts, present, microseconds))
    spent = time.process_time() - before
    assert present.all()
    assert counts.tolist() == list(range(phases + 1))
    assert phases > 3 or spent < 0.2  # two that spun would take 1.2
