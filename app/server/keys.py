"""Who may call the inference routes: whoever has the key or, with no key, programs on this machine."""

import hmac
import ipaddress
import re
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from ..core.errors import InvalidInput, Unauthorized
from ..core.settings import Settings

_bearer = HTTPBearer(scheme_name="API key", description="LASTTOKEN_API_KEY, if it is set.", auto_error=False)


async def require_api_key(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    settings = request.app.state.gateway.settings
    if (key := settings.api_key) is None:
        return _refuse_other_sites(request.headers, settings)
    given = bearer.credentials.encode("latin-1") if bearer else b""  # the header's own bytes
    if not hmac.compare_digest(given, key.get_secret_value().encode()):
        raise Unauthorized("This server needs its API key, sent as 'Authorization: Bearer KEY'")


def check_exposure(address: str, settings: Settings) -> None:
    if not (settings.api_key or settings.allow_no_key or _is_loopback(address)):
        raise InvalidInput(
            f"With no key, anyone who reaches {settings.host} could use this server. Set LASTTOKEN_API_KEY or, "
            "behind a gateway that checks its callers, --allow-no-key"
        )


def _refuse_other_sites(headers: Headers, settings: Settings) -> None:
    """A web page can post to this port from its visitor's browser, or point its own name at loopback."""
    allowed = set(map(_host_name, settings.allowed_hosts))
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    known = (name := _host_name(host)) in {*allowed, settings.host.lower()} or _is_loopback(name)
    if not known and (allowed or not settings.allow_no_key):
        stranger = f"for the host {host!a:.80}"
    elif (
        origin is None
        or origin.partition("://")[2].lower() == host.lower()
        or _host_name(origin) in allowed
        or headers.get("sec-fetch-site") == "same-origin"  # a proxy has rewritten Host
        or (settings.allow_no_key and "authorization" in headers)  # only a gateway lets another site send that
    ):
        return
    else:
        stranger = f"from a page of {origin!a:.80}"
    advice = "set LASTTOKEN_API_KEY, or name it with --allowed-hosts"
    raise HTTPException(HTTPStatus.FORBIDDEN, f"A server with no key takes no request {stranger}: {advice}")


def _host_name(place: str) -> str:
    return re.sub(r"^\w+://|(?<!:):\d+/?$|/$", "", place).strip("[]").lower()


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return f".{name}".endswith(".localhost")
