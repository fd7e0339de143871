"""Request in, reply out. `Service` and `Call` load on first use, since they bring in torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..core.system import prepare_threads

if TYPE_CHECKING:
    from .call import Call
    from .service import Service

__all__ = ["Call", "Service"]

prepare_threads()  # OpenMP reads its settings once, as torch loads


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{name.lower()}", __name__), name)
