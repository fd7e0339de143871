"""Answers with their exact last-token states. Names load on first use, so importing the package is instant."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Client": ".client",
    "EndpointHandler": ".endpoint",
    "Settings": ".settings",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
