"""Feedback from applications, and an operator's routes for review, audit and recorded traffic."""

import asyncio
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from ...core.errors import Conflict, InvalidInput, NotFound
from ...core.strict import parse
from ...review.desk import Desk, History, Mark, Review
from ...review.judging import judge_items
from ..gateway import gateway_of
from ..json_body import read_json
from ..openapi import request_body

MAX_ITEMS, MAX_LABELS, MAX_JUDGED = 2000, 10_000, 50
_WAITS = (0.1, 0.2, 0.7)  # seconds, since feedback can overtake its answer's record

router = APIRouter(tags=["review"])
admin_router = APIRouter(prefix="/admin", tags=["review"])

_desk = lru_cache(4)(Desk)


def desk_of(request: Request) -> Desk:
    return _desk(Path(gateway_of(request).settings.data_dir))


OwnDesk = Annotated[Desk, Depends(desk_of)]
Id = Annotated[str, Field(max_length=64, pattern=r"^[\w-]+$")]
Version = Annotated[int | None, Query(ge=1, lt=2**31, description="Default: the live one, or a newer one that waits.")]
Limit = Annotated[int, Query(ge=0, le=MAX_ITEMS, description="The most items.")]
Widen = Annotated[bool, Query(description="Review a level that is on offer only through a higher one.")]


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    answer_id: Id
    label: Literal[0, 1] | None = Field(description="1 for right and 0 for wrong. Null takes it back.")


class Labels(BaseModel):
    model_config = ConfigDict(extra="forbid")

    labels: dict[Id, Mark] = Field({}, max_length=MAX_LABELS, description='1, 0 or "skip". Null takes a label back.')
    judge: Id | None = Field(None, description=f"An upstream that labels the next items, at most {MAX_JUDGED}.")
    finish: bool = Field(False, description="Certify the coverage that the labels so far support.")


class KeptLabels(BaseModel):
    kept: int


@router.post("/feedback", openapi_extra=request_body(Feedback))
async def feedback(request: Request, desk: OwnDesk) -> Feedback:
    """Says whether a recorded answer was right. It trains the next version, and neither certifies nor withdraws."""
    settings = gateway_of(request).settings
    given = parse(Feedback, await read_json(request, settings))
    for seconds in _WAITS if settings.record or settings.record_plain else ():
        try:
            await run_in_threadpool(desk.traffic.set_feedback, given.answer_id, given.label)
            return given
        except NotFound:
            await asyncio.sleep(seconds)
    if not desk.traffic.path.exists() or not (settings.record or settings.record_plain):
        raise Conflict("This server keeps no answers, so feedback has nothing to join: serve with --record")
    await run_in_threadpool(desk.traffic.set_feedback, given.answer_id, given.label)
    return given


@admin_router.get("/review/{verifier}")
def review(
    verifier: str, accuracy: float, desk: OwnDesk, version: Version = None, limit: Limit = 20, widen: Widen = False
) -> Review:
    """The answers to judge next: to certify the level, or once it is on offer, to audit it."""
    return desk.review(verifier, accuracy, version, limit, widen)


@admin_router.post("/review/{verifier}", openapi_extra=request_body(Labels))
async def label(
    verifier: str,
    request: Request,
    desk: OwnDesk,
    accuracy: float | None = None,
    version: Version = None,
    limit: Limit = 20,
) -> Review | KeptLabels:
    """Keeps labels. With `accuracy`, it replies as GET does."""
    settings = gateway_of(request).settings
    given = parse(Labels, await read_json(request, settings))
    if accuracy is None and (given.judge or given.finish):
        raise InvalidInput("judge and finish need the level: add ?accuracy= to the address", "accuracy")

    def keep() -> Review | KeptLabels:
        if accuracy is None:
            desk.label(verifier, given.labels)
            return KeptLabels(kept=len(given.labels))
        desk.review(verifier, accuracy, version, 0)  # a bad level is refused before any label is kept
        desk.label(verifier, given.labels)
        if given.judge:
            items = desk.review(verifier, accuracy, version, min(limit, MAX_JUDGED)).items
            judge_items(desk, verifier, items, given.judge, settings)
        if given.finish:
            desk.finish(verifier, accuracy, version)
        return desk.review(verifier, accuracy, version, limit)

    return await run_in_threadpool(keep)


@admin_router.get("/review/{verifier}/history")
def history(verifier: str, desk: OwnDesk) -> History:
    """Coverage, audited accuracy and its bound over time, for each level."""
    return desk.history(verifier)


@admin_router.get("/traffic")
def traffic(request: Request, desk: OwnDesk) -> dict[str, Any]:
    """How much is recorded, and the limits."""
    shown = {"record", "record_plain", "record_mb", "record_days"}
    return gateway_of(request).settings.model_dump(include=shown) | desk.traffic.describe()


@admin_router.delete("/traffic")
def delete_traffic(desk: OwnDesk, verifier: str | None = None, before: float | None = None) -> dict[str, int]:
    """All recorded answers, or one verifier's, or those before a time in seconds since 1970. For good."""
    if before != before:  # SQLite would take NaN for no condition
        raise InvalidInput("must be a number", "before")
    return {"deleted": desk.traffic.delete(verifier=verifier, before=before)}


@admin_router.get("/traffic/{answer_id}")
def recorded_answer(answer_id: str, desk: OwnDesk) -> dict[str, Any]:
    """All that is kept of one answer."""
    return desk.traffic.details(answer_id)


@admin_router.delete("/traffic/{answer_id}", status_code=204)
def delete_answer(answer_id: str, desk: OwnDesk) -> None:
    desk.traffic.delete(answer_id)
