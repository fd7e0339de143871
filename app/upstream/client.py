"""The one client for every role: judge, teacher, fallback and checked model."""

import asyncio
import json
import os
import random
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx

from ..core.errors import InvalidInput, Unavailable
from ..core.settings import Settings
from .address import Address, read_addresses
from .receipts import Receipts, digest

Messages = Sequence[dict[str, Any]]

MAX_REPLY_BYTES = 8 * 2**20
MAX_FAILURES = 3  # of one call. Being told to slow down is no failure, and goes on until the deadline.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 20
_BAD_REQUEST = (400, 413, 422)


class UpstreamFailed(Unavailable):
    """It gave no answer. The message names the upstream, and never its URL or key."""

    error_type = "upstream"


class UpstreamRefused(UpstreamFailed):
    """It will not answer this request, though it may answer others."""


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _TryAgain(Exception):
    def __init__(self, cause: str, is_busy: bool = False, pause: float = 0) -> None:
        self.cause, self.is_busy, self.pause = cause, is_busy, pause


class Upstream:
    def __init__(self, address: Address, timeout: float, concurrency: int) -> None:
        self.name, self.model, self._address = address.name, address.model, address
        self._timeout, self._concurrency = timeout, concurrency
        self._places = asyncio.Semaphore(concurrency)
        self._http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))

    def submit(self, messages: Messages, **options: Any) -> Future[Reply]:
        """Never blocks. The deadline covers the wait for a place, and cancelling the future ends the call.

        `options` are those of a chat completion. Callbacks run on the client's thread, and must be quick.
        """
        return asyncio.run_coroutine_threadsafe(self._call(self._body(messages, options)), _loop(os.getpid()))

    def ask_all(
        self, conversations: Sequence[Messages], receipts: Path | None = None, **options: Any
    ) -> list[Reply | None]:
        """For a job: None where it refuses that one request. Equal requests are sent once.

        Each reply is in `receipts` as soon as it arrives. After a failure no call starts, and those in flight finish.
        """
        bodies = [self._body(messages, options) for messages in conversations]
        work = self._call_all(bodies, Receipts(receipts) if receipts else None)
        future = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))
        try:
            return future.result()
        finally:
            future.cancel()

    def _body(self, messages: Messages, options: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value is not None}
        return given | {"model": self.model, "messages": list(messages), "stream": False}

    async def _call_all(self, bodies: list[dict[str, Any]], receipts: Receipts | None) -> list[Reply | None]:
        distinct = {digest(body): body for body in bodies}
        waiting = iter(distinct.items())
        replies: dict[str, Reply] = {}
        refusals: list[Exception] = []
        failures: list[Exception] = []

        async def work() -> None:
            while not failures and (item := next(waiting, None)):
                try:
                    replies[item[0]] = await self._paid_once(item[1], receipts)
                except UpstreamRefused as refusal:
                    refusals.append(refusal)
                except Exception as failure:
                    failures.append(failure)

        await asyncio.gather(*(work() for _ in range(self._concurrency)))
        if failures or (len(refusals) > 1 and not replies):  # then the cause is not in any one request
            raise (failures or refusals)[0]
        return [replies.get(digest(body)) for body in bodies]

    async def _paid_once(self, body: dict[str, Any], receipts: Receipts | None) -> Reply:
        request = [self.name, body]
        if receipts and (kept := await asyncio.to_thread(receipts.get, request)):
            return Reply(**kept)
        reply = await self._call(body)
        if receipts:
            await asyncio.to_thread(receipts.put, request, asdict(reply))
        return reply

    async def _call(self, body: dict[str, Any]) -> Reply:
        cause, failures, pause = "", 0, _FIRST_PAUSE
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeout) as deadline, self._places:
                while True:
                    try:
                        return await self._post(body)
                    except _TryAgain as error:
                        cause, failures = error.cause, failures + (not error.is_busy)
                        wait = max(error.pause, pause * random.uniform(0.5, 1))
                    if failures == MAX_FAILURES or asyncio.get_running_loop().time() + wait > (deadline.when() or 0):
                        raise UpstreamFailed(f"The upstream {self.name} {cause}")
                    await asyncio.sleep(wait)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        before = f". Before that it {cause}" if cause else ""
        raise UpstreamFailed(f"The upstream {self.name} gave no answer in {self._timeout:g} seconds{before}")

    async def _post(self, body: dict[str, Any]) -> Reply:
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        headers |= {"authorization": f"Bearer {key}"} if (key := self._address.key) else {}
        url, content = f"{self._address.url}/chat/completions", bytearray()
        try:
            async with self._http.stream("POST", url, content=json.dumps(body), headers=headers) as response:
                async for piece in response.aiter_bytes():
                    content += piece
                    if len(content) > MAX_REPLY_BYTES:
                        raise UpstreamFailed(f"The upstream {self.name} sent over {MAX_REPLY_BYTES:,} bytes")
        except httpx.HTTPError as error:
            raise _TryAgain(f"could not be reached ({type(error).__name__})") from None
        if response.status_code != 200:
            raise self._error(response, content)
        return _reply(content)

    def _error(self, response: httpx.Response, content: bytearray) -> Exception:
        status = response.status_code
        if status in (401, 403):  # their messages quote the key
            return UpstreamFailed(f"The upstream {self.name} answered {status}: check {self._address.key_variable}")
        cause = f"answered {status}"
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            message = str(json.loads(content)["error"]["message"])
            cause += f": {message.replace(self._address.key, '…') if self._address.key else message!r:.300}"
        if status in (408, 429) or status >= 500:
            pause = response.headers.get("retry-after", "")
            return _TryAgain(cause, status == 429, float(pause) if pause.replace(".", "", 1).isdecimal() else 0)
        advice = ". Check its model's name, and that its URL ends as in /v1" if status == 404 else ""
        kind = UpstreamRefused if status in _BAD_REQUEST else UpstreamFailed
        return kind(f"The upstream {self.name} {cause}{advice}")


def _reply(content: bytearray) -> Reply:
    try:
        completion = json.loads(content)
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message, finish = choice["message"], choice.get("finish_reason")
        text = message["content"] or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        text.encode()
        text = "" if message.get("refusal") or finish == "content_filter" else text
        text = "" if choice.get("answer_id") and choice.get("reason") else text  # another lasttoken abstained
        counts = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
        return Reply(text, finish == "length", *counts)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise _TryAgain("sent something that is not a chat completion") from None


def upstream(name: str, settings: Settings, field: str | None = None) -> Upstream:
    """A process has one for each name, so that all roles share its cap. `field` is where the name was given."""
    addresses = read_addresses(settings.upstream)
    if name not in addresses:
        known = f"There are: {', '.join(addresses)}" if addresses else "Name one with --upstream NAME=MODEL@URL"
        raise InvalidInput(f"no upstream is named {name!r:.80}. {known}", field)
    with _making:
        return _shared(addresses[name], settings.upstream_timeout_seconds, settings.upstream_concurrency, os.getpid())


_making = threading.Lock()


@cache
def _shared(address: Address, timeout: float, concurrency: int, process: int) -> Upstream:
    _loop(process)
    return Upstream(address, timeout, concurrency)


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """By process, since a fork has no threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="upstreams", daemon=True).start()
    return loop
