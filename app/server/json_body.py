"""Parses a request's JSON within the limits, without stalling the event loop."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

import numpy as np
import orjson
from starlette.requests import ClientDisconnect, Request

from ..core.errors import InvalidInput, LasttokenError, TooLarge
from ..core.settings import Settings
from ..core.system import return_free_memory
from ..service.budget import Budget
from .bodies import LARGE_BYTES, Body
from .memory import room_for

MAX_JSON_VALUES = 2**22
MAX_JSON_OBJECTS = 2**19  # strings, keys, lists and objects
# What each takes once it is parsed and checked.
_VALUE_BYTES, _OBJECT_BYTES = 48, 256
_HUGE_BYTES = 2**23
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_Result = TypeVar("_Result")

# Large bodies take turns: more threads would only fight over the GIL, and keep small requests waiting.
_large_bodies = ThreadPoolExecutor(1, thread_name_prefix="large-body")


async def read_json(request: Request, settings: Settings) -> Any:
    with ExitStack() as held:
        return await work_on(await request.app.state.gateway.bodies.read(request, held), settings, lambda data: data)


async def work_on(
    body: Body, settings: Settings, work: Callable[[Any], _Result], budget: Budget | None = None
) -> _Result:
    """Parses the body, which frees its bytes, and hands the result to `work`; both in a thread."""
    size = len(body.content)

    def run() -> _Result:
        if body.left.is_set():  # while it waited for its turn
            raise ClientDisconnect
        try:
            return work(_parse(body, settings.max_nesting, budget))
        except LasttokenError as error:
            # Its frames hold all that was parsed, and the futures that carry it make a cycle of them.
            error.__context__ = error.__cause__ = None
            raise error.with_traceback(None) from None
        finally:
            if body.counted > _HUGE_BYTES:
                return_free_memory()

    return await asyncio.get_running_loop().run_in_executor(_large_bodies if size > LARGE_BYTES else None, run)


def _parse(body: Body, max_nesting: int, budget: Budget | None) -> Any:
    with body as received:
        content = bytes(received)
    try:
        if (encoding := json.detect_encoding(content)) != "utf-8":
            content = content.decode(encoding).encode()
        body.count(_parsed_bytes(content, max_nesting))
        # orjson is quicker and leaner. json lets NaN and lone surrogates pass, so that their errors name a field.
        with room_for(body.counted, budget) if budget else nullcontext():
            return orjson.loads(content) if len(content) > LARGE_BYTES else json.loads(content)
    except TooLarge:
        raise
    except ValueError as error:
        raise InvalidInput(f"not valid JSON: {error}", "body") from None


def _parsed_bytes(content: bytes, max_nesting: int) -> int:
    """About the memory that the body will take. The limits are checked here, since a parser cannot be interrupted."""
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    objects = marks.count(b'"') // 2
    if objects <= MAX_JSON_OBJECTS:
        marks = b"".join(marks.split(b'"', 2 * MAX_JSON_OBJECTS)[::2])  # those outside strings
        brackets = marks.translate(_DEPTH_STEPS, b",")
        if np.frombuffer(brackets[: 2 * MAX_JSON_OBJECTS], np.int8).cumsum().max(initial=0) > max_nesting:
            raise TooLarge(f"nested deeper than the limit of {max_nesting} levels (max_nesting)", "body")
        objects += len(brackets) // 2
    if objects > MAX_JSON_OBJECTS:
        raise TooLarge(f"more than the limit of {MAX_JSON_OBJECTS} JSON strings, lists and objects", "body")
    if (values := marks.count(b",") + 1) > MAX_JSON_VALUES:
        raise TooLarge(f"more than the limit of {MAX_JSON_VALUES} JSON values", "body")
    width = 1 if content.isascii() and b"\\u" not in content else 4  # one emoji widens its whole string
    return max(len(content) * width, values * _VALUE_BYTES + objects * _OBJECT_BYTES)
