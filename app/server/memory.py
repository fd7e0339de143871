"""Keeps the process near what the budget counts."""

import asyncio
import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import psutil

from ..core.system import return_free_memory
from ..service.budget import Budget, Share

_SWEEP_BYTES, _GROWTH_BYTES = 2**24, 2**26
_WATCH_SECONDS = 0.25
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

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._released = self._resident = 0
        self._watcher: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Steps of changing size leave holes in the heap, so it is also trimmed whenever it has grown."""
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        process = psutil.Process()
        while self._is_busy():
            await asyncio.sleep(_WATCH_SECONDS)
            self._resident = min(self._resident, resident := process.memory_info().rss)
            if resident > self._resident + _GROWTH_BYTES:
                await asyncio.to_thread(return_free_memory)
                self._resident = process.memory_info().rss

    def released(self, size: int) -> None:
        self._released += max(0, size)
        if self._released > _SWEEP_BYTES:
            self._released, loop = 0, asyncio.get_running_loop()
            loop.call_later(_UNWINDING_SECONDS, loop.run_in_executor, None, _sweep)


def _sweep() -> None:
    gc.collect()
    return_free_memory()
