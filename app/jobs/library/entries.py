"""What the library says of each thing. Names are relative to the data directory."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...store.states import Sample

Shelf = Literal["files", "stores", "verifiers"]


class Entry(BaseModel):
    name: str
    bytes: int = 0
    modified_at: datetime | None = None
    error: str | None = Field(None, description="Why it cannot be read. It can still be deleted.")


class StoreEntry(Entry):
    rows: int = 0
    right: int | None = Field(None, description="Null for a store that was begun in format version 1.")
    wrong: int | None = None
    complete: bool = False
    model: str | None = None
    layers: list[int] = []


class VerifierEntry(Entry):
    model: str | None = None
    layer: int | None = None
    verdict: str | None = None


class Listing(BaseModel):
    """Each list is in order of name."""

    files: list[Entry] = []
    stores: list[StoreEntry] = []
    verifiers: list[VerifierEntry] = []
    more: bool = Field(False, description="One of the lists goes on past limit.")


class FileDetails(Entry):
    start: str | None = Field(description="Its first characters, if it is text.")


class VerifierDetails(VerifierEntry):
    about: dict[str, Any] = Field(description="As GET /verifiers/{name} describes it.")
    report: str | None = Field(description="A name for GET /admin/files.")


class StoredRow(Sample):
    row: int


class StoreDetails(StoreEntry):
    settings: dict[str, Any]
    has_greedy: bool
    samples: list[StoredRow]
    next: int | None = Field(description="The offset that the next page starts from; null after the last.")
