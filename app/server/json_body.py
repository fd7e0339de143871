"""Parses a request's JSON within the limits, without stalling the event loop."""

import asyncio
import codecs
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from starlette.requests import Request

from ..core.errors import InvalidInput, TooLarge
from ..core.settings import Settings
from ..core.system import return_free_memory
from .bodies import LARGE_BYTES

MAX_JSON_VALUES = 2**20
_HUGE_BYTES = 2**23
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(rb"[\w.+-]{1,8192}+")
_PLAIN_STRING = re.compile(rb'"[^"\\\x00-\x1f]{0,1024}+"')
_TOKEN_IDS = re.compile(rb"\[[\d,\s]{1,2097152}+\]")
# About a megabyte of a string at most, ending neither inside a character nor inside an escape or a pair of them.
_TEXT = re.compile(rb'(?:[^"\\]{1,1024}+[\x80-\xbf]{0,3}+|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.){0,1024}+')
_Result = TypeVar("_Result")

# Large bodies take turns: more threads would only fight over the GIL, and keep small requests waiting.
_large_bodies = ThreadPoolExecutor(1, thread_name_prefix="large-body")


async def read_json(request: Request, settings: Settings) -> Any:
    with ExitStack() as held:
        return await work_on(await request.app.state.gateway.bodies.read(request, held), settings, lambda data: data)


async def work_on(body: memoryview, settings: Settings, work: Callable[[Any], _Result]) -> _Result:
    """Parses the body, which releases it, and hands the result to `work`; both in a thread."""

    size = len(body)

    def run() -> _Result:
        try:
            return work(parse_json(body, settings.max_nesting))
        except InvalidInput as error:
            # Its frames hold all that was parsed, and the futures that carry it make a cycle of them.
            error.__context__ = error.__cause__ = None
            raise error.with_traceback(None) from None
        finally:
            if size > _HUGE_BYTES:
                return_free_memory()

    return await asyncio.get_running_loop().run_in_executor(_large_bodies if size > LARGE_BYTES else None, run)


def parse_json(body: memoryview, max_nesting: int) -> Any:
    try:
        return (_parse_large if len(body) > LARGE_BYTES else _parse_small)(body, max_nesting)
    except RecursionError:
        raise TooLarge(f"nested deeper than the limit of {max_nesting} levels (max_nesting)", "body") from None
    except TooLarge:
        raise
    except ValueError as error:
        raise InvalidInput(f"not valid JSON: {error}", "body") from None
    finally:
        body.release()


def _parse_small(body: memoryview, max_nesting: int) -> Any:
    level = [[data := json.loads(bytes(body))]]
    for _ in range(max_nesting + 1):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for values in children for child in values if type(child) in (dict, list)]
        if not level:
            return data
    raise RecursionError


def _parse_large(body: memoryview, max_nesting: int) -> Any:
    if not (encoding := json.detect_encoding(bytes(body[:4]))).startswith("utf-8"):
        body = memoryview(str(body, encoding).encode())
    return _PiecewiseParser(body).document(max_nesting)


class _PiecewiseParser:
    """Gives what `json.loads` gives, which it calls on short pieces.

    On a whole body that holds the GIL for seconds, counts nothing, and takes four bytes a character, twice, if one
    character is an emoji.
    """

    def __init__(self, body: memoryview) -> None:
        self._body = body
        self._at = len(codecs.BOM_UTF8) if body[:3] == codecs.BOM_UTF8 else 0
        self._values = 0
        self._shared_ids: dict[int, int] = {}

    def document(self, levels: int) -> Any:
        value = self._value(levels)
        if self._peek():
            raise self._expected("nothing more")
        return value

    def _value(self, levels: int) -> Any:
        self._values += 1
        if self._values + len(self._shared_ids) > MAX_JSON_VALUES:
            raise TooLarge(f"more than the limit of {MAX_JSON_VALUES} JSON values", "body")
        first = self._peek()
        if first == b'"':
            return self._string()
        if first not in (b"[", b"{"):
            return self._load(self._take(_SCALAR))
        if not levels:
            raise RecursionError
        if first == b"{":
            return {self._key(): self._value(levels - 1) for _ in self._members(b"}")}
        if piece := self._take(_TOKEN_IDS):
            # Equal ids share one object: freeing millions of them would hold the GIL too.
            return list(map(self._shared_ids.setdefault, ids := self._load(piece), ids))
        return [self._value(levels - 1) for _ in self._members(b"]")]

    def _members(self, closing: bytes) -> Iterator[None]:
        self._at += 1
        if self._peek() != closing:
            yield
            while self._peek() == b",":
                self._at += 1
                yield
        self._pass(closing)

    def _key(self) -> str:
        key = self._string()
        self._pass(b":")
        return key

    def _string(self) -> str:
        if self._peek() and (piece := self._take(_PLAIN_STRING)):
            return piece[1:-1].decode(errors="surrogatepass")
        self._pass(b'"')
        parts = []
        while self._body[self._at : self._at + 1] != b'"':
            if not (piece := self._take(_TEXT)):
                raise self._expected("the string's end")
            parts.append(self._load(b'"%b"' % piece))
        self._at += 1
        return "".join(parts)

    def _peek(self) -> bytes:
        if not (first := self._body[self._at : self._at + 1].tobytes()).isspace():
            return first
        self._take(_SPACE)
        return self._body[self._at : self._at + 1].tobytes()

    def _pass(self, mark: bytes) -> None:
        if self._peek() != mark:
            raise self._expected(repr(mark.decode()))
        self._at += 1

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        if not (found := pattern.match(self._body, self._at)):
            return b""
        self._at = found.end()
        return found[0]

    def _load(self, piece: bytes) -> Any:
        try:
            return json.loads(piece.decode(errors="surrogatepass"))
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg.removesuffix(' at')} near byte {self._at - len(piece) + error.pos}") from None

    def _expected(self, what: str) -> ValueError:
        return ValueError(f"Expecting {what} at byte {self._at}")
