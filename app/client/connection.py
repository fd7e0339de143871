"""JSON over HTTP, with retries. A failure comes back as the kind of error that the server raised."""

import json
import random
from collections.abc import Mapping
from time import sleep
from typing import Any

import httpx
import orjson

from ..api import tensor_reply
from ..core import errors

Body = dict[str, Any]

_LONGEST_WAIT = 60.0
_FAILURES: dict[int, type[errors.LasttokenError]] = {
    400: errors.InvalidInput,
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.TooLarge,
    422: errors.InvalidInput,
    429: errors.Overloaded,
    503: errors.Unavailable,
}


def to_json(body: Mapping[str, Any]) -> bytes:
    try:
        # Not orjson, which writes NaN as null: that would mean "the default".
        return json.dumps(body, default=lambda array: array.tolist(), separators=(",", ":")).encode()
    except (AttributeError, TypeError) as error:
        raise errors.InvalidInput(f"The request is not JSON, nor arrays: {error}") from None


class Connection:
    def __init__(self, url: str, api_key: str, retries: int, timeout: float | None) -> None:
        try:
            base_url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise errors.InvalidInput(f"{url!r} is not a URL: {error}") from None
        if base_url.scheme not in ("http", "https") or not base_url.host:
            raise errors.InvalidInput(f"The URL must start with http:// or https://, got {url!r}")
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Content-Type": "application/json", "Accept": "application/json", **_bearer(api_key)},
            timeout=httpx.Timeout(timeout, connect=30),
            # Shorter than uvicorn's 5 s, so that no request goes out on a connection that is being closed.
            limits=httpx.Limits(keepalive_expiry=2),
        )
        self._retries = retries

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None, *, key: str = "") -> Any:
        """`key` stands in for the connection's own."""
        content = None if body is None else to_json(body)
        for attempt in range(self._retries + 1):
            try:
                response = self._http.request(method, path, content=content, headers=_bearer(key))
            except httpx.RequestError as error:
                raise errors.Unavailable(f"No reply from {self._http.base_url}: {error!r}") from None
            if response.status_code not in (429, 503) or attempt == self._retries:
                break
            sleep(_seconds_to_wait(response, attempt))
        return _read(response)

    def close(self) -> None:
        self._http.close()


def _bearer(key: str) -> dict[str, Any]:
    if not key.isprintable():
        raise errors.InvalidInput("The API key holds a line break or another control character")
    return {"Authorization": f"Bearer {key}".encode()} if key else {}


def _seconds_to_wait(response: httpx.Response, attempt: int) -> float:
    asked = response.headers.get("Retry-After", "")
    backoff = 0.5 * 2 ** min(attempt, 10) * (1 + random.SystemRandom().random() / 4)
    return min(max(backoff, float(asked) if asked.isdecimal() else 0), _LONGEST_WAIT)


def _read(response: httpx.Response) -> Any:
    if response.status_code == 204:
        return None
    if response.headers.get("Content-Type") == tensor_reply.MEDIA_TYPE:
        return tensor_reply.unpack(response.content)
    try:
        reply = orjson.loads(response.content)
    except orjson.JSONDecodeError:
        reply = None
    if response.is_success and reply is not None:
        return reply
    # An Endpoint's own server words its errors as `detail`.
    message = (reply.get("error") or reply.get("detail")) if isinstance(reply, dict) else None
    failure = _FAILURES.get(response.status_code, errors.LasttokenError)
    if isinstance(message, str) and (field := reply.get("field")):
        raise failure(message.removeprefix(f"{field}: "), field)
    raise failure(message or f"{response.url} answered {response.status_code}: {response.text[:200]!r}")
