"""One replica: an engine, and the app that a single process serves, without its keys and jobs."""

import asyncio
import gc
import os
import sys
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, cast

import psutil
import ray
from prometheus_client.core import Metric
from ray import serve
from starlette.types import Message

from ...core.settings import Settings
from ...review.traffic import RecordedAnswer
from ...server.app import create_app
from ...server.gateway import Gateway
from ...server.lifecycle import SWITCH_SECONDS
from .placement import Placement


class _Outbox:
    """Stands in for the recorder. Records travel to the front with replies, since one machine alone may write them."""

    dropped = 0

    def __init__(self) -> None:
        self._records: deque[RecordedAnswer] = deque()
        self.add = self._records.append

    def take(self) -> list[RecordedAnswer]:
        return [self._records.popleft() for _ in range(len(self._records))]

    def close(self) -> None:
        """The front asks for the rest before it stops a replica."""


class Replica:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        offered = int(node["Resources"]["CPU"])
        cores = min(offered, psutil.cpu_count(logical=False) or offered)
        threads = settings.threads or placement.threads(cores, int(node["Resources"].get("GPU", 0)))
        os.environ.update(OMP_NUM_THREADS=str(threads), NUMBA_NUM_THREADS=str(threads))  # before torch is imported
        self._place = {"node": node["NodeManagerAddress"], "pid": os.getpid(), "threads": threads}

        from ...service import Service

        self._gateway, self._outbox = Gateway(settings), _Outbox()
        self._service = Service(settings, cast(Any, self._outbox))
        self._gateway.open(self._service)
        self._app = create_app(self._gateway, admin=None)
        self._running: set[asyncio.Task[None]] = set()
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()

    async def answer(
        self, path: str, body: bytes, user_agent: str
    ) -> AsyncIterator[tuple[list[Message], list[RecordedAnswer]]]:
        """The app's ASGI messages for one POST, and new records. To the app, a cancelled call is a caller who left."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        headers = [(b"user-agent", user_agent.encode("latin-1"))]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        self._running.add(task)
        task.add_done_callback(self._running.remove)
        task.add_done_callback(lambda _: sent.put_nowait({}))
        try:
            while first := await sent.get():
                messages = [first, *(sent.get_nowait() for _ in range(sent.qsize()))]
                yield [message for message in messages if message], self._outbox.take()
                if not messages[-1]:
                    return
        finally:
            received.put_nowait({"type": "http.disconnect"})

    async def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's facts, and this replica's own."""
        return await asyncio.to_thread(self._service.info), {"replica": _rank(), **self._place}

    async def records(self) -> list[RecordedAnswer]:
        return self._outbox.take()

    async def tokenizer_info(self) -> dict[str, Any]:
        return self._service.tokenizer_info()

    async def verifiers(self) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._service.verifiers)

    async def metrics(self) -> tuple[int, list[Metric]]:
        return _rank(), self._gateway.metrics.families()

    async def clear_prefix_cache(self) -> None:
        await asyncio.to_thread(self._service.clear_prefix_cache)

    async def check_health(self) -> None:
        """Ray Serve replaces a replica whose engine has stopped."""
        self._gateway.require_service()


def _rank() -> int:
    return serve.get_replica_context().rank.rank
