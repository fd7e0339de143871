"""What each verifier was trained on, and what it can promise."""

from typing import Any

from fastapi import APIRouter, Request

from ..gateway import gateway_of

router = APIRouter(tags=["verifiers"])


@router.get("/verifiers")
def verifiers(request: Request) -> dict[str, list[dict[str, Any]]]:
    """Each one's recipe, quality and accuracies. One that is damaged, or is another model's, has an error."""
    return {"verifiers": gateway_of(request).require_service().verifiers()}


@router.get("/verifiers/{name}")
def verifier(name: str, request: Request) -> dict[str, Any]:
    """One verifier's recipe, its measured quality, and the accuracies that answer mode can be asked for."""
    return gateway_of(request).require_service().verifier(name)
