"""Bodies on their way in: a deadline for each, and one memory budget for all."""

import asyncio
import mmap
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass, field
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ..core.errors import Overloaded, TooLarge
from ..core.settings import Settings

LARGE_BYTES = 2**18
SLOWEST_BYTES_PER_SECOND = 2**14
_KEPT_FOR_SMALL = 8  # an eighth of the budget, so that stalled uploads cannot shut ordinary requests out


async def pieces(request: Request, settings: Settings) -> AsyncGenerator[bytes, None]:
    """`request.stream()` with a deadline. Waiting uses up patience and bytes earn it back, so a trickle ends too."""
    patience = most = settings.body_timeout_seconds
    stream = request.stream()
    while True:
        started = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                piece = await anext(stream)
        except TimeoutError:
            message = (
                f"body: stalled, or slower than {SLOWEST_BYTES_PER_SECOND} bytes a second, "
                f"for the limit of {most:g} seconds (body_timeout_seconds)"
            )
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message, {"Connection": "close"}) from None
        patience = min(most, patience - (time.monotonic() - started) + len(piece) / SLOWEST_BYTES_PER_SECOND)
        yield piece
        if not piece:  # the stream's last
            return


class Bodies:
    """Bytes count as they come, so a length that is only declared takes no room."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        kept = settings.max_open_body_bytes // _KEPT_FOR_SMALL
        self._room_for_large = max(settings.max_open_body_bytes - kept, settings.max_body_bytes)
        self._room = self._room_for_large + kept
        self._lock = threading.Lock()
        self._open_large = 0
        self.open_bytes = 0

    async def read(self, request: Request, held: ExitStack) -> "Body":
        """The body counts until `held` closes."""
        declared = 0 if "transfer-encoding" in request.headers else int(request.headers.get("content-length", 0))
        self._check_size(declared)
        body, size = Body(self), 0
        held.callback(body.count, 0)
        # Mapped pages cost nothing until written, and go back at once. The heap would keep what refused bodies took.
        with memoryview(mmap.mmap(-1, declared or self._settings.max_body_bytes)) as room:
            async for piece in pieces(request, self._settings):
                self._check_size(size + len(piece))
                body.count(size + len(piece))
                room[size : size + len(piece)] = piece
                size += len(piece)
            body.content = held.enter_context(room[:size])
        return body

    def change(self, before: int, after: int) -> int:
        """Counts one body at another size, and returns that. The largest still fits while it is the only large one."""
        after = min(after, self._room_for_large)
        with self._lock:
            large = self._open_large + after * (after > LARGE_BYTES) - before * (before > LARGE_BYTES)
            if after > before and (large > self._room_for_large or self.open_bytes + after - before > self._room):
                limit = self._settings.max_open_body_bytes
                raise Overloaded(f"Open requests have filled their limit of {limit} bytes (max_open_body_bytes)")
            self._open_large = large
            self.open_bytes += after - before
        return after

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise TooLarge(f"larger than the limit of {limit} bytes (max_body_bytes)", "body")


@dataclass
class Body:
    budget: Bodies
    content: memoryview = field(init=False)
    counted: int = 0
    left: threading.Event = field(default_factory=threading.Event)  # set once its sender has gone

    def count(self, size: int) -> None:
        """First its bytes, then what is made of them."""
        self.counted = self.budget.change(self.counted, size)

    def __enter__(self) -> memoryview:
        return self.content

    def __exit__(self, *_: object) -> None:
        self.content.release()
