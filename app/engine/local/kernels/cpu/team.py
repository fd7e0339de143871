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
_CLAIMED, _DONE, _SLEEPERS, _FIRST_MEMBER = 0, _LINE, 2 * _LINE, 3 * _LINE
_TICKET, _PHASE_START = range(2)
_SPINS_BEFORE_SLEEP = 5000  # some 100 microseconds: longer than most waits, far shorter than a time slice
_SYS_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 202, 128, 129, 2**31 - 1  # Linux on x86-64, private to the process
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
def _add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda c, builder, s, v: builder.atomic_rmw("add", *v, "seq_cst")


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda c, builder, s, v: builder.load_atomic(v[0], "seq_cst", 8)


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _futex(_: Any, counter: Any, operation: Any, value: Any) -> Any:
    """On the counter's low half, with no timeout."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(64)
        call(builder, "syscall", word, word(_SYS_FUTEX), *values, word(0))

    return types.void(counter, types.int64, types.int64), emit


@kernel
def join(board: Any, thread: int, threads: int) -> Any:
    """This thread's handle: the shared counters, its own, and the size of the team."""
    own = at(pointer(board), _FIRST_MEMBER + thread * _LINE)
    own[_TICKET] = _add(at(pointer(board), _CLAIMED), 1)
    return pointer(board), own, threads


@kernel
def claim(member: Any, parts: int) -> Iterator[int]:
    """This thread's parts of the next phase. A ticket past the phase's end is kept for a later one."""
    board, own, _ = member
    start = own[_PHASE_START]
    own[_PHASE_START] += parts
    while own[_TICKET] < start + parts:
        _wait(board, start)
        yield own[_TICKET] - start
        if _add(at(board, _DONE), 1) + 1 == start + parts and _read(at(board, _SLEEPERS)):
            _futex(at(board, _DONE), _FUTEX_WAKE, _EVERYONE)
        own[_TICKET] = _add(at(board, _CLAIMED), 1)


@kernel
def claim_rows(member: Any, count: int) -> Iterator[int]:
    """This thread's rows of the next phase: runs of whole tiles."""
    tiles = (count + ROWS - 1) // ROWS
    parts = min(tiles, member[2])
    for part in claim(member, parts):
        for row in range(tiles * part // parts * ROWS, min(tiles * (part + 1) // parts * ROWS, count)):  # noqa: UP028
            yield row


@kernel
def _wait(board: Any, parts_done: int) -> None:
    """A long wait means that another thread has lost its core, and sleeping frees this one for it."""
    done = at(board, _DONE)
    for _ in range(_SPINS_BEFORE_SLEEP):
        if _read(done) >= parts_done:
            return
        _pause()
    _add(at(board, _SLEEPERS), 1)
    seen = _read(done)
    while seen < parts_done:
        _futex(done, _FUTEX_WAIT, seen)  # returns at once if the count has moved on
        seen = _read(done)
    _add(at(board, _SLEEPERS), -1)
