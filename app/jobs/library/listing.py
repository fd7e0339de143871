"""Finds and describes what a data directory holds. Of a store it reads only the manifest and the rows asked for."""

import codecs
import heapq
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...core.errors import InvalidInput, NotFound
from ...core.files import MANIFEST
from ...store.pages import Wanted, read_page
from ...store.states import GREEDY, Manifest, StateStore, holds_rows, is_store
from ...verifier.verifier import FOLDER, WEIGHTS, Verifier
from ..confinement import ConfinedPaths
from .entries import (
    Entry,
    FileDetails,
    Listing,
    Shelf,
    StoreDetails,
    StoredRow,
    StoreEntry,
    VerifierDetails,
    VerifierEntry,
)

SHOWN_BYTES = 4096


class Shelves:
    def __init__(self, paths: ConfinedPaths) -> None:
        self._paths = paths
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
            files=[Entry(**self._stat(name, self._root / name)) for name in page["files"]],
            stores=list(map(self._store, page["stores"])),
            verifiers=list(map(self._verifier, page["verifiers"])),
            more=any(len(names) >= needed for names in found.values()),
        )

    def walk(self, top: Path) -> Iterator[tuple[Shelf, str]]:
        """Without hidden things, the server's own, and the parts of stores and verifiers. No link is followed."""
        root = str(self._root)
        for folder, folders, files in os.walk(top):
            base = folder[len(root) :].strip("/")
            prefix = f"{base}/" if base else ""
            folders[:] = [name for name in folders if self._is_shown(prefix, name)]
            if WEIGHTS in files and base.rpartition("/")[0] == FOLDER:
                folders.clear()
                yield "verifiers", base.removeprefix(f"{FOLDER}/")
            elif MANIFEST in files and base and is_store(Path(folder)):
                folders[:] = [name for name in folders if name != GREEDY]
                yield "stores", base
            else:
                yield from (("files", prefix + name) for name in files if self._is_shown(prefix, name))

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

    def store(self, name: str, wanted: Wanted, offset: int, limit: int) -> StoreDetails:
        path = self._paths.existing(self.locate("stores", name))
        manifest = Manifest.read(path)
        rows, following = read_page(StateStore(path), wanted, offset, limit) if manifest.rows else ([], None)
        return StoreDetails(
            **dict(self._store(self._paths.show(path))),
            settings=manifest.settings,
            has_greedy=holds_rows(path / GREEDY),
            samples=[StoredRow(row=row, **dict(sample)) for row, sample in rows],
            next=following,
        )

    def verifier(self, name: str) -> VerifierDetails:
        path = self._paths.existing(self.locate("verifiers", name))
        report = path / "report.html"
        return VerifierDetails(
            **dict(self._verifier(path.name)),
            about=Verifier.load(path).describe(),
            report=self._paths.show(report) if report.is_file() else None,
        )

    def _is_shown(self, prefix: str, name: str) -> bool:
        """A name that is not text could not be sent back in a request."""
        is_text = name.isascii() or name == name.encode(errors="replace").decode()
        return is_text and not name.startswith(".") and not (not prefix and self._paths.is_private(self._root / name))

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
            **{field: getattr(manifest, field) for field in ("rows", "right", "wrong", "complete", "layers")},
            model=manifest.origin.model if manifest.origin else None,
        )

    def _verifier(self, name: str) -> VerifierEntry:
        folder = self._root / FOLDER / name
        own = self._stat(name, folder / WEIGHTS)
        try:
            verifier = Verifier.load(folder)
        except InvalidInput as error:
            return VerifierEntry(**own | {"error": self._paths.shorten(str(error))})
        verdict = (verifier.quality or {}).get("verdict")
        return VerifierEntry(**own, model=verifier.model, layer=verifier.layer, verdict=verdict)
