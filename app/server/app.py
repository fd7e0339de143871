"""Puts the routers together."""

from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from .. import __version__
from ..core.errors import LasttokenError
from . import console, failures
from .admin import Admin
from .gateway import Gateway
from .keys import require_api_key
from .openapi import DocumentedApp
from .request_log import RequestLog
from .routers import embed, openai, operations, predict, review, tokenizer, verifiers


def create_app(gateway: Gateway, admin: Admin | None) -> FastAPI:
    app = DocumentedApp(
        title="lasttoken",
        summary="A language model's answers, with the exact last-token hidden state behind them.",
        version=__version__,
        redoc_url=None,
    )
    app.state.gateway = gateway
    app.add_middleware(RequestLog, metrics=gateway.metrics)
    for kind in (LasttokenError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, failures.respond)

    keyed, errors = [Depends(require_api_key)], _errors(failures.Error)
    for router in (predict.router, embed.router, tokenizer.router, verifiers.router, operations.router):
        app.include_router(router, dependencies=keyed, responses=errors)
    app.include_router(openai.router, dependencies=keyed, responses=_errors(failures.OpenAIError))
    app.include_router(review.router, dependencies=keyed, responses=errors)
    health_checks = [Depends(admin.check_data_dir)] if admin else []
    app.include_router(operations.open_router, dependencies=health_checks, responses=errors)
    if admin:
        app.include_router(admin.router, responses=errors)
        for router in (operations.admin_router, review.admin_router):
            app.include_router(router, dependencies=[Depends(admin.require_key)], responses=errors)
        app.include_router(console.router)
    return app


def _errors(shape: type) -> dict[int | str, dict[str, Any]]:
    return {
        "4XX": {"model": shape, "description": "The request would fail again, but for 429: the queue is full."},
        "5XX": {"model": shape, "description": "The model is not ready (503), or a step failed."},
    }
