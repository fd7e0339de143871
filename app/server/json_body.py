"""Reads a request's JSON within the limits, without stalling the event loop."""

import asyncio
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from json.decoder import JSONArray, JSONObject  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any, TypeVar

from starlette.requests import Request

from ..errors import InvalidInput, TooLarge
from ..settings import Settings

MAX_JSON_VALUES = 2**20
_LARGE_BYTES = 2**18
_TOKEN_IDS = re.compile(r"[\d,\s]{1,2097152}+\]", re.ASCII)
_Result = TypeVar("_Result")
_Scan = Callable[[str, int], tuple[Any, int]]

# Large bodies take turns: more threads would only fight over the GIL, and keep small requests waiting.
_large_bodies = ThreadPoolExecutor(1, thread_name_prefix="large-body")


async def read_json(request: Request, settings: Settings) -> Any:
    return await work_on(await read_body(request, settings), settings, lambda data: data)


async def read_body(request: Request, settings: Settings) -> bytearray:
    limit = settings.max_body_bytes
    refusal = TooLarge(f"body: larger than the limit of {limit} bytes (max_body_bytes)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise refusal
    return body


async def work_on(body: bytearray, settings: Settings, work: Callable[[Any], _Result]) -> _Result:
    """Parses the body and hands it to `work`, both in a thread."""
    pool = _large_bodies if len(body) > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(pool, lambda: work(_parse(body, settings.max_nesting)))


def _parse(body: bytearray, max_nesting: int) -> Any:
    too_deep = TooLarge(f"body: nested deeper than the limit of {max_nesting} levels (max_nesting)")
    try:
        data = json.loads(body, cls=_InterruptibleDecoder if len(body) > _LARGE_BYTES else None)
    except RecursionError:
        raise too_deep from None
    except TooLarge:
        raise
    except ValueError as error:
        raise InvalidInput(f"body: not valid JSON: {error}") from None
    level = [[data]]
    for _ in range(max_nesting + 1):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for values in children for child in values if type(child) in (dict, list)]
        if not level:
            return data
    raise too_deep


class _InterruptibleDecoder(json.JSONDecoder):
    """The C parser holds the GIL for a whole body, up to seconds. This uses it only for strings and id lists."""

    def __init__(self) -> None:
        super().__init__()
        self._values = 0
        self._shared_ids: dict[int, int] = {}
        self._at_once = json.JSONDecoder().raw_decode
        self.parse_array = self._array
        self.parse_object = self._object
        self.scan_once = py_make_scanner(self)

    def _array(self, place: tuple[str, int], scan: _Scan, *rest: Any) -> tuple[Any, int]:
        text, start = place
        if _TOKEN_IDS.match(text, start):
            ids, end = self._at_once(text, start - 1)
            # Equal ids share one object: freeing millions of them would hold the GIL too.
            return list(map(self._shared_ids.setdefault, ids, ids)), end
        return JSONArray(place, self._counting(scan), *rest)

    def _object(self, place: tuple[str, int], strict: bool, scan: _Scan, *rest: Any) -> tuple[Any, int]:
        return JSONObject(place, strict, self._counting(scan), *rest)

    def _counting(self, scan: _Scan) -> _Scan:
        def counted(text: str, start: int) -> tuple[Any, int]:
            self._values += 1
            if self._values > MAX_JSON_VALUES:
                raise TooLarge(f"body: more than the limit of {MAX_JSON_VALUES} JSON values")
            return scan(text, start)

        return counted
