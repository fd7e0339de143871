"""Finds and describes what a data directory holds. Of a store it reads only the manifest and the rows asked for."""

import codecs
import heapq
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...core.errors import Conflict, InvalidInput, LasttokenError, NotFound
from ...core.files import MANIFEST
from ...pipelines.ownership.owners import is_the_servers_name, owner_of, part_names, what_is
from ...review.certificates import Certificates
from ...review.traffic import Traffic
from ...store.pages import Search, count_rows, read_page
from ...store.states import GREEDY, Manifest, StateStore, holds_rows, is_store
from ...verifier.verifier import WEIGHTS, Verifier
from ...verifier.versions import FOLDER, Verifiers
from ..confinement import ConfinedPaths
from ..job import ACTIVE
from ..table import JobTable
from .entries import (
    FileDetails,
    LibraryEntry,
    Listing,
    Names,
    Shelf,
    StoreDetails,
    StoredRow,
    StoreEntry,
    VerifierDetails,
    VerifierEntry,
)

SHOWN_BYTES = 4096
MAX_ENTRIES = 10_000
PAGE = "report.html"


class Shelves:
    def __init__(self, paths: ConfinedPaths, table: JobTable) -> None:
        self._paths, self._table = paths, table
        self._root = paths.data_dir

    def listing(self, contains: str, offset: int, limit: int) -> Listing:
        """Memory follows `offset + limit`, however much there is."""
        found: dict[Shelf, list[str]] = {"files": [], "stores": [], "verifiers": []}
        needed = offset + limit + 1
        for shelf, name in self.walk(self._root):
            if contains.casefold() in name.casefold():
                found[shelf].append(name)
                if len(found[shelf]) > 2 * needed:
                    found[shelf] = heapq.nsmallest(needed, found[shelf])
        page = {shelf: sorted(names)[offset : offset + limit] for shelf, names in found.items()}
        return Listing(
            files=[LibraryEntry(**self._stat(name, self._root / name)) for name in page["files"]],
            stores=list(map(self._store, page["stores"])),
            verifiers=list(map(self._verifier, page["verifiers"])),
            traffic=self._traffic(),
            more=any(len(names) >= needed for names in found.values()),
        )

    def walk(self, top: Path) -> Iterator[tuple[Shelf, str]]:
        """Without hidden things, the server's own, and the parts of stores and verifiers. No link is followed."""
        root = str(self._root)
        for folder, folders, files in os.walk(top):
            base = folder[len(root) :].strip("/")
            prefix = f"{base}/" if base else ""
            folders[:] = [name for name in folders if self._is_shown(prefix, name)]
            if owner := what_is(Path(folder)) if base and (WEIGHTS in files or MANIFEST in files) else None:
                parts = part_names(Path(folder), owner)
                folders[:], files = ([name for name in names if name not in parts] for names in (folders, files))
                if owner == "verifier" and base.rpartition("/")[0] == FOLDER:
                    yield "verifiers", base.removeprefix(f"{FOLDER}/")
                elif owner == "store" and not owner_of(Path(folder)):
                    yield "stores", base
            yield from (("files", prefix + name) for name in files if self._is_shown(prefix, name))

    def names(self, upstreams: Iterable[str]) -> Names:
        found: dict[str, set[str]] = {field: set() for field in Names.model_fields}
        for shelf, name in self.walk(self._root):
            found[shelf].add(name)
            page = f"{FOLDER}/{name}/{PAGE}" if shelf == "verifiers" else name
            if page.endswith(f"/{PAGE}") and (self._root / page).is_file():
                found["reports"].add(page)
        found["upstreams"].update(upstreams)
        holders = {name.rpartition("/")[0] for name in found["files"]}
        folders = {str(each) for name in holders if name for each in (Path(name), *Path(name).parents[:-1])}
        found["folders"] = folders - found["stores"] - {FOLDER, *(f"{FOLDER}/{name}" for name in found["verifiers"])}
        return Names(**{field: heapq.nsmallest(MAX_ENTRIES, names) for field, names in found.items()})

    def locate(self, shelf: Shelf, name: str) -> Path:
        """Inside the data directory. A link stands for itself, so that deleting one leaves its target alone."""
        given = Path(FOLDER, name) if shelf == "verifiers" else Path(name)
        is_link = shelf == "files" and os.path.islink(self._root / given)  # noqa: PTH114 (Path's raises on a long name)
        path = self._paths.place(given.parent) / given.name if is_link else self._paths.place(given)
        if self._root not in path.parents:
            raise InvalidInput(f"{name!r:.80} is not inside the data directory, which is all that the library holds")
        is_there = {
            "files": lambda: is_link or path.exists(),
            "stores": lambda: is_store(path),
            "verifiers": lambda: path.parent == self._root / FOLDER and (path / WEIGHTS).exists(),
        }
        if not is_there[shelf]():
            raise NotFound(f"No {shelf.removesuffix('s')} is called {name!r:.200}")
        return path

    def file(self, name: str) -> FileDetails:
        if not (path := self._paths.place(self.locate("files", name))).is_file():
            raise NotFound(f"No file is called {name!r:.200}")
        start = None
        with path.open("rb") as file, suppress(UnicodeDecodeError):
            start = codecs.getincrementaldecoder("utf-8-sig")().decode(file.read(SHOWN_BYTES))
        return FileDetails(**self._stat(self._paths.show(path), path), start=None if "\0" in (start or "") else start)

    def store(self, name: str, wanted: Search, offset: int, limit: int) -> StoreDetails:
        path = self._paths.existing(self.locate("stores", name))
        manifest, shown = Manifest.read(path), self._paths.show(path)
        store = StateStore(path) if manifest.rows else None
        rows, following = read_page(store, wanted, offset, limit) if store else ([], None)
        count, counted_to = count_rows(store, wanted) if store else (0, None)
        entry = self._store(shown)
        if entry.identity != manifest.identity:  # else a correction could name the new store with the old one's row
            raise Conflict(f"{shown} was replaced while it was being read: load it again")
        job = None if manifest.complete else self._table.writer_of(shown)
        return StoreDetails(
            **dict(entry),
            settings=manifest.settings,
            has_greedy=holds_rows(path / GREEDY),
            job=job.id if job and (job.resumable or job.state in ACTIVE) else None,
            samples=[StoredRow(row=row, **dict(sample)) for row, sample in rows],
            next=following,
            count=count,
            counted_to=counted_to,
        )

    def verifier(self, name: str) -> VerifierDetails:
        path = self._paths.existing(self.locate("verifiers", name))
        shelf, certificates = Verifiers(path.parent), Certificates(path.parent)

        def report(folder: Path) -> str | None:
            return self._paths.show(folder / PAGE) if (folder / PAGE).is_file() else None

        def levels(verifier: Verifier) -> dict[str, Any]:
            return {"accuracies": certificates.offers(path.name, verifier)}

        live, versions = shelf.get(path.name), shelf.versions(path.name)
        return VerifierDetails(
            **dict(self._verifier(path.name)),
            about=live.describe() | levels(live),
            report=report(path),
            versions=[
                each
                | {"report": report(versions.path(each["version"]))}
                | ({} if "error" in each else levels(versions.load(each["version"])))
                for each in versions.describe()
            ],
        )

    def _traffic(self) -> dict[str, Any] | None:
        try:
            recorded = Traffic(self._root).describe()
        except LasttokenError as error:
            return {"error": self._paths.shorten(str(error))}
        return recorded if recorded["answers"] else None

    def _is_shown(self, prefix: str, name: str) -> bool:
        """A name that is not text could not be sent back in a request."""
        is_text = name.isascii() or name == name.encode(errors="replace").decode()
        return is_text and not name.startswith(".") and not is_the_servers_name(prefix + name)

    def _stat(self, name: str, path: Path) -> dict[str, Any]:
        try:
            status = path.lstat()
        except OSError as error:  # it went while the list was being made
            return {"name": name, "error": error.strerror}
        return {"name": name, "bytes": status.st_size, "modified_at": datetime.fromtimestamp(status.st_mtime, UTC)}

    def _store(self, name: str) -> StoreEntry:
        path = self._root / name
        own = self._stat(name, path / MANIFEST)
        try:
            manifest = Manifest.read(path)
            parts = [manifest, *([Manifest.read(path / GREEDY)] if (path / GREEDY / MANIFEST).is_file() else [])]
        except (InvalidInput, OSError) as error:
            return StoreEntry(**own | {"error": self._paths.shorten(str(error))})
        return StoreEntry(
            **own | {"bytes": sum(extent.bytes for part in parts for extent in part.files.values())},
            **{
                field: getattr(manifest, field)
                for field in ("identity", "rows", "right", "wrong", "complete", "layers")
            },
            model=manifest.origin.model if manifest.origin else None,
        )

    def _verifier(self, name: str) -> VerifierEntry:
        folder = self._root / FOLDER / name
        own = self._stat(name, folder / WEIGHTS)
        try:
            versions = Verifiers(folder.parent).versions(name)
            verifier = versions.load(versions.live or 1)
        except InvalidInput as error:
            return VerifierEntry(**own | {"error": self._paths.shorten(str(error))})
        verdict = (verifier.quality or {}).get("verdict")
        return VerifierEntry(
            **own,
            model=verifier.model,
            layer=verifier.layer,
            verdict=verdict,
            version=verifier.version,
            newest_version=max(versions.numbers()),
        )
