"""Keeps the process near what the budget counts."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..core.system import return_free_memory
from ..service.budget import Budget, Share

_SWEEP_BYTES = 2**24
_UNWINDING_SECONDS = 0.02  # for the request's own frames to end


@contextmanager
def room_for(size: int, budget: Budget) -> Iterator[None]:
    """For work that takes memory only while it runs. The largest needs the budget nearly to itself."""
    with closing(Share(budget)) as share:
        share.grow(min(size, budget.limit * 3 // 4))
        yield
        if size > _SWEEP_BYTES:
            return_free_memory()


class Sweeper:
    """Python frees a request's cycles of references late, and glibc then keeps the memory. Used on the event loop."""

    def __init__(self) -> None:
        self._released = 0

    def released(self, size: int) -> None:
        self._released += max(0, size)
        if self._released > _SWEEP_BYTES:
            self._released, loop = 0, asyncio.get_running_loop()
            loop.call_later(_UNWINDING_SECONDS, loop.run_in_executor, None, _sweep)


def _sweep() -> None:
    gc.collect()
    return_free_memory()
