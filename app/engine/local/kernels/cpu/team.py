"""Threads that go through the phases of a step together, without returning to Python in between.

Every thread runs the same code and claims numbered parts of each phase. A part starts once all parts of
earlier phases are done. Nothing waits for a thread to arrive, so any number of them finishes the work.
"""

import ctypes
import inspect
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import NamedTuple, TypeVar

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import NDArray

from .compiler import Definition, call, kernel, lowered
from .matrix_unit import MODE
from .simd import Pointer, at, emitting, pointer
from .tiles import ROWS

# The board is the counters that a team shares, and then each member's own. They lie two cache lines apart.
_LINE = 16
_CLAIMED, _DONE, _SLEEPERS, _JOINED, _FIRST_MEMBER = range(0, 5 * _LINE, _LINE)
_TICKET, _PHASE_START = range(2)
_SPINS_BEFORE_SLEEP = 5000  # some 100 microseconds: longer than most waits, far shorter than a time slice
_SYS_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 202, 128, 129, 2**31 - 1  # Linux on x86-64, private to the process

# The threads are those of torch's own OpenMP: a second pool would spin against the first.
_PARALLEL = "lasttoken_parallel"
binding.add_symbol(_PARALLEL, ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value)

_Work = TypeVar("_Work")


class Member(NamedTuple):
    """One thread's handle on its team."""

    board: Pointer
    own: Pointer
    number: int  # below `threads`
    threads: int


def team_size() -> int:
    return torch.get_num_threads()


def entry_point(function: Callable[[Member, _Work], None]) -> Callable[[int, _Work], None]:
    """Makes a function that Python calls with a number of threads, each of which then runs `function`."""
    # numba caches no closure, so this is a copy with other globals. It watches one file, so the name digests them all.
    entry = FunctionType(_entry.__code__, globals() | {"_on_every_thread": _starter(function)})
    files = sorted({*Path(__file__).parent.glob("*.py"), Path(inspect.getfile(function))})
    entry.__qualname__ = f"{function.__name__}_{MODE}_{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x}"
    compiled = numba.njit(cache=True, nogil=True)(entry)
    # Processes that start together would each compile it, and could mix up the cache's numbered files.
    compiled.compile = FileLock(Path(compiled.stats.cache_path) / f"{function.__name__}.lock")(compiled.compile)
    return lambda threads, work: compiled(np.zeros(_FIRST_MEMBER + threads * _LINE, np.int64), threads, work)


_on_every_thread: Callable[[Pointer, int, object], None]


def _entry(board: NDArray[np.int64], threads: int, work: object) -> None:
    _on_every_thread(pointer(board), threads, work)  # noqa: F821


def _starter(function: Callable[..., None]) -> Callable[[Pointer, int, object], None]:
    body = kernel(function)

    def join_and_run(board: Pointer, threads: int, work: object) -> None:
        number = _add(at(board, _JOINED), 1)
        own = at(board, _FIRST_MEMBER + number * _LINE)
        own[_TICKET] = _add(at(board, _CLAIMED), 1)
        body(Member(board, own, number, threads), work)

    @intrinsic
    def start(_: object, board: types.CPointer, threads: types.Integer, work: types.Type) -> Definition:
        result = lowered(join_and_run, (board, threads, work))

        def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
            """OpenMP hands each thread one pointer, so the arguments travel in a structure on this stack."""
            context.add_linking_libs([result.library])
            packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
            thread = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [packed.type]), "thread")
            thread.linkage = "internal"
            inside = ir.IRBuilder(thread.append_basic_block())
            arguments = cgutils.unpack_tuple(inside, inside.load(thread.args[0]))
            context.call_internal_no_propagate(inside, result.fndesc, result.signature, arguments)
            inside.ret_void()
            count, no_flags = builder.trunc(values[1], ir.IntType(32)), ir.IntType(32)(0)
            call(builder, _PARALLEL, ir.VoidType(), thread, packed, count, no_flags)

        return types.void(board, threads, work), emit

    return start


@intrinsic
def _add(_: object, counter: types.CPointer, amount: types.Integer) -> Definition:
    return types.int64(counter, types.int64), emitting(lambda builder, *v: builder.atomic_rmw("add", *v, "seq_cst"))


@intrinsic
def _read(_: object, counter: types.CPointer) -> Definition:
    return types.int64(counter), emitting(lambda builder, address: builder.load_atomic(address, "seq_cst", 8))


@intrinsic
def _pause(_: object) -> Definition:
    def emit(builder: ir.IRBuilder) -> None:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emitting(emit)


@intrinsic
def _futex(_: object, counter: types.CPointer, operation: types.Integer, value: types.Integer) -> Definition:
    """On the counter's low half, with no timeout."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> None:
        word = ir.IntType(64)
        call(builder, "syscall", word, word(_SYS_FUTEX), *values, word(0))

    return types.void(counter, types.int64, types.int64), emitting(emit)


@kernel
def claim(member: Member, parts: int) -> Iterator[int]:
    """This thread's parts of the next phase. A ticket past the phase's end is kept for a later one."""
    board, own = member.board, member.own
    start = own[_PHASE_START]
    own[_PHASE_START] += parts
    while own[_TICKET] < start + parts:
        _wait(board, start)
        yield own[_TICKET] - start
        if _add(at(board, _DONE), 1) + 1 == start + parts and _read(at(board, _SLEEPERS)):
            _futex(at(board, _DONE), _FUTEX_WAKE, _EVERYONE)
        own[_TICKET] = _add(at(board, _CLAIMED), 1)


@kernel
def claim_rows(member: Member, count: int) -> Iterator[int]:
    """This thread's rows of the next phase: runs of whole tiles."""
    tiles = (count + ROWS - 1) // ROWS
    parts = min(tiles, member.threads)
    for part in claim(member, parts):
        for row in range(tiles * part // parts * ROWS, min(tiles * (part + 1) // parts * ROWS, count)):  # noqa: UP028
            yield row


@kernel
def _wait(board: Pointer, parts_done: int) -> None:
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
