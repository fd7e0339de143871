"""The library's routes."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from ..core.strict import Integer, Text, parse
from ..jobs.library.changes import Library
from ..jobs.library.entries import (
    Deletion,
    FileDetails,
    Listing,
    Names,
    Promotion,
    Shelf,
    StoreDetails,
    StoredRow,
    VerifierDetails,
)
from ..jobs.library.listing import MAX_ENTRIES
from ..store.pages import LabelFilter, Search, Within
from ..upstream.address import read_addresses
from .gateway import gateway_of
from .json_body import read_json
from .openapi import request_body

MAX_ROWS = 1000

Offset = Annotated[int, Query(ge=0, lt=2**53)]
Contains = Annotated[str, Query(max_length=1024, description="Only those with this text, in any letter case.")]


class Correction(BaseModel):
    model_config = ConfigDict(extra="forbid")

    identity: Text = Field(description="The store's, as it came with the row.")
    row: Integer = Field(ge=0)
    id: Text | None = Field(None, description="If given, the row must have it.")
    label: Literal[0, 1] | None


class ChosenVersion(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Integer = Field(ge=1)


def create_router(library: Library) -> APIRouter:
    router = APIRouter(prefix="/library")

    @router.get("")
    def list_library(
        contains: Contains = "", offset: Offset = 0, limit: Annotated[int, Query(ge=1, le=MAX_ENTRIES)] = MAX_ENTRIES
    ) -> Listing:
        """The files, stores and verifiers in the data directory. The offset and limit apply to each list."""
        return library.listing(contains, offset, limit)

    @router.get("/names")
    def list_names(request: Request) -> Names:
        return library.names(read_addresses(gateway_of(request).settings.upstream))

    @router.get("/deletion/{kind}/{name:path}")
    def before_deleting(kind: Shelf, name: str) -> Deletion:
        """What depends on it, and what deleting it would do. Nothing is deleted."""
        return library.before_deleting(kind, name)

    @router.get("/files/{name:path}")
    def inspect_file(name: str) -> FileDetails:
        return library.file(name)

    @router.get("/verifiers/{name}")
    def inspect_verifier(name: str) -> VerifierDetails:
        return library.verifier(name)

    @router.post("/verifiers/{name}/promote", openapi_extra=request_body(ChosenVersion))
    async def promote_version(name: str, request: Request) -> Promotion:
        """Serves this version from the next request on, whether it is newer or older."""
        chosen = parse(ChosenVersion, await read_json(request, gateway_of(request).settings))
        return await run_in_threadpool(library.promote, name, chosen.version)

    @router.get("/stores/{name:path}")
    def inspect_store(
        name: str,
        offset: Offset = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 50,
        label: LabelFilter | None = None,
        contains: Contains = "",
        within: Within = "all",
    ) -> StoreDetails:
        """With a page of its rows. A search may give a short page, and goes on from `next`."""
        return library.store(name, Search(label, contains, within), offset, limit)

    @router.patch("/stores/{name:path}", openapi_extra=request_body(Correction))
    async def correct_label(name: str, request: Request) -> StoredRow:
        """Sets one row's label. Another grading leaves it as it is."""
        asked = parse(Correction, await read_json(request, gateway_of(request).settings))
        return await run_in_threadpool(library.correct, name, asked.identity, asked.row, asked.id, asked.label)

    @router.delete("/{kind}/{name:path}", status_code=204)
    def delete_entry(kind: Shelf, name: str) -> None:
        """For good. Of a store or a verifier only its own files go. What a job or a command uses is refused."""
        library.delete(kind, name)

    return router
