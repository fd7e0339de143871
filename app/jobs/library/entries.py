"""What the library says of each thing. Names are relative to the data directory."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...store.states import Sample

Shelf = Literal["files", "stores", "verifiers"]


class LibraryEntry(BaseModel):
    name: str
    bytes: int = 0
    modified_at: datetime | None = None
    error: str | None = Field(None, description="Why it cannot be read. It can still be deleted.")


class StoreEntry(LibraryEntry):
    identity: str | None = Field(None, description="What a correction names. A store that replaces it has another.")
    rows: int = 0
    right: int | None = Field(None, description="Null for a store that was begun in format version 1.")
    wrong: int | None = None
    complete: bool = False
    model: str | None = None
    layers: list[int] = []


class VerifierEntry(LibraryEntry):
    model: str | None = None
    layer: int | None = None
    verdict: str | None = None
    version: int | None = Field(None, description="The live one.")
    newest_version: int | None = None


class Listing(BaseModel):
    """Each list is in order of name."""

    files: list[LibraryEntry] = []
    stores: list[StoreEntry] = []
    verifiers: list[VerifierEntry] = []
    traffic: dict[str, Any] | None = Field(None, description="What is recorded, if any. /admin/traffic deletes it.")
    more: bool = Field(False, description="One of the lists goes on past limit.")


class FileDetails(LibraryEntry):
    start: str | None = Field(description="Its first characters, if it is text.")


class VerifierDetails(VerifierEntry):
    about: dict[str, Any] = Field(description="As GET /verifiers/{name} describes it.")
    report: str | None = Field(description="A name for GET /admin/reports.")
    versions: list[dict[str, Any]] = Field(description="Oldest first, each with its levels and its report.")


class Promotion(BaseModel):
    version: int
    withdrawn: list[float] = Field(
        description="Levels in use that it lacks. They abstain until a review certifies them."
    )


class StoredRow(Sample):
    row: int


class StoreDetails(StoreEntry):
    settings: dict[str, Any]
    has_greedy: bool
    job: str | None = Field(description="Of an unfinished store: the job that is writing it, or can be resumed to.")
    samples: list[StoredRow]
    next: int | None = Field(description="The offset that the next page starts from; null after the last.")
    count: int = Field(description="The rows that match, from the store's start, as far as counted_to.")
    counted_to: int | None = Field(description="The row at which counting stopped; null if all were counted.")


class Names(BaseModel):
    """What a form can offer to pick. Each list is in order, and has at most 10,000."""

    files: list[str]
    folders: list[str] = Field(description="Those with the user's files in them, other than stores and verifiers.")
    stores: list[str]
    verifiers: list[str]
    upstreams: list[str]
    reports: list[str] = Field(description="Pages for GET /admin/reports.")


class Upload(BaseModel):
    name: str
    bytes: int
    sha256: str


class Deletion(BaseModel):
    refusal: str | None = Field(description="Why it cannot be deleted now.")
    dependents: list[str] = Field(description="A sentence for each thing that depends on it.")
    files: int | None = Field(description="Of a file or a folder: how many files would go.")
    kept: list[str] = Field(description="The first 100 things in a store's or a verifier's folder that would stay.")
