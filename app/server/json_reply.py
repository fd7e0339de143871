"""Writes JSON and server-sent events in small pieces, so that no reply holds the GIL or sits in memory whole."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response, StreamingResponse

_CHUNK_BYTES = 2**18

# Few, since each one competes with the event loop for the GIL.
_encoders = ThreadPoolExecutor(2, thread_name_prefix="encoder")


class NamedEvent(dict[str, Any]):
    """A server-sent event whose `type` is its name too."""


def json_response(value: Any) -> Response:
    """Call it in a thread: it encodes the first chunk, which is all of an ordinary reply."""
    if isinstance(value, Response):  # it has an encoding of its own, and the socket would copy it whole
        content = memoryview(value.body)
        parts = (bytes(content[at : at + _CHUNK_BYTES]) for at in range(0, len(content), _CHUNK_BYTES))
        return StreamingResponse(in_threads(parts), headers=value.headers)
    chunks = _chunks(_pieces(value))
    first = next(chunks)
    if len(first) < _CHUNK_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(in_threads(chunks, first), media_type="application/json")


def event_chunks(events: Iterable[Any]) -> Iterator[bytes]:
    """Server-sent events. Bytes go out as they are, anything else as JSON."""

    def pieces() -> Iterator[bytes]:
        for event in events:
            yield f"event: {event['type']}\ndata: ".encode() if isinstance(event, NamedEvent) else b"data: "
            yield from [event] if isinstance(event, bytes) else _pieces(event)
            yield b"\n\n"

    return _chunks(pieces())


async def in_threads(chunks: Iterator[bytes], first: bytes = b"") -> AsyncIterator[bytes]:
    """Makes each chunk in a thread once the one before is sent, so a reader that stalls holds no thread."""
    if first:
        yield first
    while chunk := await asyncio.get_running_loop().run_in_executor(_encoders, next, chunks, b""):
        yield chunk
        if len(chunk) < _CHUNK_BYTES:
            return


def _chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.ndim == 1 else list(value)
    if isinstance(value, dict) and value:
        for place, (key, item) in enumerate(value.items()):
            yield (b"," if place else b"{") + _dumps(key) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for place, item in enumerate(value):
            yield b"," if place else b"["
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):  # many small items, each made as it is written
        yield b"["
        for place, item in enumerate(value):
            yield b"," * bool(place) + _dumps(item)
        yield b"]"
    else:
        yield _dumps(value)


def _dumps(value: Any) -> bytes:
    # Clients that split an event stream with str.splitlines would also split at these three.
    text = orjson.dumps(value)
    if text.isascii():
        return text
    return (
        text.replace(b"\xc2\x85", b"\\u0085").replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
    )
