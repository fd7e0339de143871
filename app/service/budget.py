"""The memory that all requests share, from their first token until their reply has been read."""

import threading
from collections.abc import Callable

from ..core.errors import Overloaded, TooLarge

SMALL_BYTES = 2**17  # so much never waits and is never refused; max_queue bounds their sum
_FOR_STARTS = 0.75  # the rest is for prompts that wait and answers that grow


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.Lock()
        self._waiting: dict[Share, tuple[int, Callable[[], None]]] = {}
        self._large: set[Share] = set()  # that have started

    def check(self, size: int, field: str = "inputs") -> None:
        """Refuses what could not start even alone."""
        if size > (most := int(_FOR_STARTS * self.limit)):
            raise TooLarge(
                f"the request would hold {size >> 20} MiB of tokens, states and logprobs, over the limit of "
                f"{most >> 20} MiB (three quarters of max_open_reply_bytes); send fewer inputs, or ask for less",
                field,
            )

    def grow(self, share: "Share", size: int) -> None:
        """For what cannot wait."""
        with self._lock:
            if share.closed:
                return
            if share.size + size > SMALL_BYTES and self.used + size > self.limit:
                self.check(share.size + size)
                raise Overloaded(f"Other requests hold the {self.limit >> 20} MiB of max_open_reply_bytes")
            share.size += size
            self.used += size

    def reserve(self, share: "Share", size: int, start: Callable[[], None]) -> None:
        """Calls `start` once there is room: on this thread, or on the one that makes room."""
        self.check(share.size + size)
        with self._lock:
            self._waiting[share] = size, start
        self._start_what_fits()

    def close(self, share: "Share") -> None:
        with self._lock:
            self.used -= share.size
            share.size, share.closed = 0, True
            self._waiting.pop(share, None)
            self._large.discard(share)
        self._start_what_fits()

    def _start_what_fits(self) -> None:
        starts = []
        with self._lock:
            for share, (size, start) in list(self._waiting.items()):
                is_small = share.size + size <= SMALL_BYTES
                # With no large one under way, only prompts that wait too can be in its way.
                if is_small or not self._large or self.used + size <= _FOR_STARTS * self.limit:
                    del self._waiting[share]
                    share.size += size
                    self.used += size
                    self._large.update(() if is_small else [share])
                    starts.append(start)
        for start in starts:
            start()


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0
        self.closed = False

    def grow(self, size: int) -> None:
        self.budget.grow(self, size)

    def close(self) -> None:
        self.budget.close(self)

    def abandon(self) -> None:
        """For the garbage collector, which may interrupt a thread that holds the budget's lock."""
        if not self.closed:
            threading.Thread(target=self.close, daemon=True).start()
