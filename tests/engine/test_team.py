import os
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from lasttoken.engine.local.kernels.cpu.team import claim, join

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the kernels are for x86")
_sleep = numba.types.ExternalFunction("usleep", numba.int32(numba.int32))


@numba.njit(nogil=True)
def relay(board, thread, threads, counts, microseconds):
    """Each phase has one slow part, which needs the phase before it."""
    member = join(board, thread, threads)
    for phase in range(1, len(counts)):
        for _ in claim(member, 1):
            _sleep(numba.int32(microseconds))
            counts[phase] = counts[phase - 1] + 1


@pytest.mark.parametrize(("phases", "microseconds"), [(3, 200_000), (1000, 100)])
def test_waiting_threads_sleep_and_none_misses_its_wake_up(phases, microseconds):
    threads, board, counts = 3, np.zeros(256, np.int64), np.zeros(phases + 1, np.int64)
    relay(board.copy(), 0, 1, counts[:1], 0)

    def cpu_seconds(thread):
        before = time.thread_time()
        relay(board, thread, threads, counts, microseconds)
        return time.thread_time() - before

    with ThreadPoolExecutor(threads) as pool:
        spent = sum(pool.map(cpu_seconds, range(threads), timeout=120))
    assert counts.tolist() == list(range(phases + 1))
    assert phases > 3 or spent < 0.05
