"""What each verifier was trained on, what it can promise, and whether that holds."""

from typing import Any

from fastapi import APIRouter, Request

from ...core.errors import Unavailable
from ...review.desk import Desk
from ..gateway import gateway_of
from .review import OwnDesk

router = APIRouter(tags=["verifiers"])


@router.get("/verifiers")
def verifiers(request: Request, desk: OwnDesk) -> dict[str, list[dict[str, Any]]]:
    """Each one's recipe, quality and accuracies. One that is damaged, or is another model's, has an error."""
    described = gateway_of(request).require_service().verifiers()
    return {"verifiers": [each if "error" in each else _watched(each, desk) for each in described]}


@router.get("/verifiers/{name}")
def verifier(name: str, request: Request, desk: OwnDesk) -> dict[str, Any]:
    """One verifier's recipe, its measured quality, the accuracies that it can be asked for, and their audit."""
    return _watched(gateway_of(request).require_service().verifier(name), desk)


def _watched(described: dict[str, Any], desk: Desk) -> dict[str, Any]:
    try:
        return described | {"audit": desk.audits(described["name"]), "unfamiliar": desk.unfamiliar(described["name"])}
    except Unavailable as error:  # clients need the rest to ask at all
        return described | {"audit": [], "unfamiliar": None, "audit_error": str(error)}
