"""The bearer key of the inference routes."""

import hmac
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ..core.errors import Unauthorized

_bearer = HTTPBearer(scheme_name="API key", description="LASTTOKEN_API_KEY, if it is set.", auto_error=False)


async def require_api_key(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    key = request.app.state.gateway.settings.api_key
    if key is None:
        return
    given = bearer.credentials.encode("latin-1") if bearer else b""  # the header's own bytes
    if not hmac.compare_digest(given, key.get_secret_value().encode()):
        raise Unauthorized("This server needs its API key, sent as 'Authorization: Bearer KEY'")
