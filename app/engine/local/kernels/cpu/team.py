"""Threads that go through the phases of a step together, without returning to Python in between.

Every thread runs the same code and claims numbered parts of each phase. A part starts once all parts of
earlier phases are done. Nothing waits for a thread to arrive, so any number of them finishes the work.
"""

import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import at, call, kernel, pointer
from .tiles import ROWS

_LINE = 16  # counters lie two cache lines apart
_CLAIMED, _DONE, _FIRST_MEMBER = 0, _LINE, 2 * _LINE
_TICKET, _PHASE_START = range(2)
_SPINS_BEFORE_YIELD = 1000
_launching = threading.Lock()  # not every threading layer of numba takes two callers at once

# OpenMP first, since torch has its pool running already, and two pools would spin against each other.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def entry_point(function: Callable[..., None]) -> Any:
    """Compiles a function for `launch`. numba's cache watches one file, so the name carries a digest of them all."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ += f"_{zlib.crc32(sources):08x}"
    return numba.njit(cache=True, nogil=True, parallel=True)(function)


def team_size() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def launch(entry: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Calls `entry(threads, board, *arguments)`, which starts the team with `prange` and `join`."""
    with _launching:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        entry(threads, np.zeros(_FIRST_MEMBER + threads * _LINE, np.int64), *arguments)


@intrinsic
def _increment(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda c, builder, s, v: builder.atomic_rmw("add", v[0], ir.IntType(64)(1), "acq_rel")


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda c, builder, s, v: builder.load_atomic(v[0], "acquire", 8)


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


_yield_core = types.ExternalFunction("sched_yield", types.int32())


@kernel
def join(board: Any, thread: int, threads: int) -> Any:
    """This thread's handle: the shared counters, its own, and the size of the team."""
    own = at(pointer(board), _FIRST_MEMBER + thread * _LINE)
    own[_TICKET] = _increment(at(pointer(board), _CLAIMED))
    return pointer(board), own, threads


@kernel
def claim(member: Any, parts: int) -> Iterator[int]:
    """This thread's parts of the next phase. A ticket past the phase's end is kept for a later one."""
    board, own, _ = member
    start = own[_PHASE_START]
    own[_PHASE_START] += parts
    while own[_TICKET] < start + parts:
        _wait(at(board, _DONE), start)
        yield own[_TICKET] - start
        _increment(at(board, _DONE))
        own[_TICKET] = _increment(at(board, _CLAIMED))


@kernel
def claim_rows(member: Any, count: int) -> Iterator[int]:
    """This thread's rows of the next phase: runs of whole tiles."""
    tiles = (count + ROWS - 1) // ROWS
    parts = min(tiles, member[2])
    for part in claim(member, parts):
        for row in range(tiles * part // parts * ROWS, min(tiles * (part + 1) // parts * ROWS, count)):  # noqa: UP028
            yield row


@kernel
def _wait(counter: Any, value: int) -> None:
    spins = 0
    while _read(counter) < value:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield_core()
        _pause()
