"""Routes for whoever runs the server."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..gateway import gateway_of
from .review import OwnDesk

open_router = APIRouter(tags=["operations"])
router = APIRouter(tags=["operations"])
admin_router = APIRouter(tags=["admin"])


@open_router.get("/health")
async def health(request: Request) -> dict[str, str]:
    """200 while the model answers; 503 while it loads, or if the engine or data directory is lost. Needs no key."""
    gateway_of(request).require_service()
    return {"status": "ok"}


@router.get("/info")
def info(request: Request) -> dict[str, Any]:
    """The model, its revision, device and precision, the runner and why, and the limits."""
    return gateway_of(request).require_service().info()


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request, desk: OwnDesk) -> PlainTextResponse:
    """Prometheus metrics."""
    return PlainTextResponse(gateway_of(request).metrics.render(desk.gauges()), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@admin_router.delete("/admin/cache", status_code=204)
def clear_cache(request: Request) -> None:
    """Empties the prefix cache."""
    gateway_of(request).require_service().clear_prefix_cache()
