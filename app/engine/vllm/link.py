"""HTTP to the plugin's routes, on an event loop of its own."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import httpx

from ...core.errors import InvalidInput, LasttokenError, LoadFailed, StepFailed, Unavailable
from .description import Description

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_SILENCE_SECONDS = 60  # the plugin writes every second, even with nothing to say
_REMINDER_SECONDS = 30
_KINDS: dict[str, type[LasttokenError]] = {"invalid": InvalidInput, "unavailable": Unavailable, "failed": StepFailed}


class Link:
    """`Unavailable` means that vLLM may yet answer, and `LoadFailed` that someone must mend something first."""

    def __init__(self, url: str, api_key: str | None) -> None:
        root = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        self.name = f"vLLM at {root.copy_with(userinfo=b'')}"
        self._http = httpx.AsyncClient(
            base_url=f"{root}/v1/lasttoken",
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=_SILENCE_SECONDS,
            # A connection for each request. They expire before uvicorn closes them, at 5 s.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2),
            trust_env=False,  # a proxy that leads to the Hub does not lead to vLLM
        )
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="lasttoken-engine", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def wait_for_description(self, seconds: float) -> Description:
        """vLLM listens only once its model is loaded."""
        deadline, remind_at = time.monotonic() + seconds, 0.0
        while True:
            try:
                return self.start(self.describe()).result()
            except Unavailable as error:
                if (now := time.monotonic()) >= deadline:
                    raise LoadFailed(f"{error}; gave up after {seconds:g} s (vllm_wait_seconds)") from None
                if now >= remind_at:
                    logger.warning("%s; waiting for it", error)
                    remind_at = now + _REMINDER_SECONDS
                time.sleep(min(1, deadline - now))

    async def describe(self) -> Description:
        return Description.read(await self._get("/model"))

    async def weights_digest(self, shape: list[Any], instance: str) -> str:
        """The first part of the fingerprint. It is made there, since the samples of a large model are many."""
        body = json.dumps({"shape": shape, "instance": instance}).encode()
        async with self._request("POST", "/weights", body) as response:
            return json.loads(await response.aread())

    async def status(self) -> dict[str, Any]:
        return await self._get("/status")

    @asynccontextmanager
    async def generate(self, body: bytes) -> AsyncIterator[AsyncIterator[list[dict[str, Any]]]]:
        """Yields the lines of the reply. Leaving closes the connection, and vLLM aborts what is left."""
        async with self._request("POST", "/generate", body) as response:
            yield (self._updates(line) async for line in response.aiter_lines())

    async def prune(self, name: str, rows: list[int]) -> None:
        async with self._request("POST", "/prune", json.dumps({"name": name, "rows": rows}).encode()) as response:
            await response.aread()

    def close(self) -> None:
        """Cancels all work, and lets it clean up."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()
            runner.run(self._http.aclose())

    def _updates(self, line: str) -> list[dict[str, Any]]:
        updates = json.loads(line)
        for update in updates:
            if "error" in update:
                kind = _KINDS[update["kind"]]
                raise kind(f"vLLM {'refused this request' if kind is InvalidInput else 'failed'}: {update['error']}")
        return updates

    async def _get(self, path: str) -> dict[str, Any]:
        async with self._request("GET", path) as response:
            try:
                return dict(json.loads(await response.aread()))
            except (ValueError, TypeError):
                raise LoadFailed(f"What answers as {self.name} is some other server; check vllm_url") from None

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: bytes | None = None) -> AsyncIterator[httpx.Response]:
        try:
            async with self._http.stream(method, path, content=body) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            raise Unavailable(f"No reply from {self.name} ({str(error) or type(error).__name__})") from None

    def _refusal(self, response: httpx.Response) -> LasttokenError:
        if response.status_code in (401, 403):
            return LoadFailed(f"{self.name} refused the key; set LASTTOKEN_VLLM_API_KEY to its --api-key")
        if response.status_code == 404:
            return LoadFailed(f"{self.name} has no lasttoken plugin; start it with `lasttoken-vllm serve MODEL`")
        kind = Unavailable if response.is_server_error else LoadFailed
        return kind(f"{self.name} answered {response.status_code}: {response.text[:300]}")
