"""Gives each kind of failure its status code, and each protocol its error shape."""

import logging
import traceback
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from ..core import errors
from ..core.strict import refusal

logger = logging.getLogger(__name__)

_STATUS: dict[type, int] = {
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.InvalidInput: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.LasttokenError: 500,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES: dict[type, str] = {
    errors.ContextExceeded: "context_length_exceeded",
    errors.Unauthorized: "invalid_api_key",
}


class Error(BaseModel):
    error: str
    error_type: str
    field: str | None = None  # the part of the request that it is about


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(BaseModel):
    error: OpenAIErrorDetail


def speaks_openai(path: str) -> bool:
    return path.startswith("/v1/")


def render(path: str, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that tell a caller of `path` about the error."""
    if isinstance(error, RequestValidationError):
        error = refusal(error.errors())
    status, kind, message = _classify(error)
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    field = error.field if isinstance(error, errors.LasttokenError) else None
    field = field and field.encode(errors="backslashreplace").decode()
    if not speaks_openai(path):
        return status, Error(error=message, error_type=kind, field=field).model_dump(exclude_none=True)
    detail = OpenAIErrorDetail(
        message=message,
        type=_OPENAI_TYPES.get(status, "invalid_request_error"),
        param=field,
        code=_OPENAI_CODES.get(type(error), kind),
    )
    return 400 if status == 422 else status, OpenAIError(error=detail).model_dump()


async def respond(request: Request, error: Exception) -> JSONResponse:
    status, body = render(request.scope["path"], error)
    return JSONResponse(body, status, error.headers if isinstance(error, HTTPException) else _HEADERS.get(status))


def _classify(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, errors.LasttokenError):
        return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), error.error_type, str(error)
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail
    # Without the exception's message, which may quote a prompt.
    logger.error("Unexpected %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return 500, "internal", f"Unexpected {type(error).__name__}; the server's log has the trace"
