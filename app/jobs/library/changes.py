"""Every change that a route makes to the library."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ...core.errors import Conflict, TooLarge
from ...core.files import atomic_write, free_bytes, nearest_existing
from ...pipelines.ownership.claims import claimed, clear_remains
from ...pipelines.ownership.owners import Owner, check_owner, delete_whole, owner_of
from ...review.desk import Desk
from ...store.edits import correct_label
from ...verifier.versions import FOLDER, check_name
from ..confinement import ConfinedPaths
from ..table import JobTable
from .dependents import dependents_of
from .entries import Deletion, Promotion, Shelf, StoredRow, Upload
from .listing import Shelves

_OWNERS: dict[Shelf, Owner] = {"stores": "store", "verifiers": "verifier"}
_NAMED_KEPT = 100


class Library(Shelves):
    def __init__(self, paths: ConfinedPaths, table: JobTable) -> None:
        super().__init__(paths, table)
        clear_remains(paths.data_dir)

    def upload(self, name: str, pieces: Iterable[bytes], expected_bytes: int, overwrite: bool) -> Upload:
        if (path := self._paths.place(Path(name))) == self._root:
            raise Conflict("An upload needs a name")
        self._paths.require_shown(path)
        _check_upload(path, overwrite)
        if expected_bytes > (free := free_bytes(path)):
            raise TooLarge(f"The upload has {expected_bytes:,} bytes, and the disk has room for {free:,}")
        with claimed(writes=[path], follow_links=False):
            replaces, digest = path.exists(), hashlib.sha256()
            with atomic_write(path) as file:
                for piece in pieces:
                    file.write(piece)
                    digest.update(piece)
                _check_upload(path, overwrite)  # now that nothing else can take the name
                size = file.tell()
            if replaces:
                self._table.note_change(self._paths.show(path), "replaced")
        return Upload(name=self._paths.show(path), bytes=size, sha256=digest.hexdigest())

    def delete(self, shelf: Shelf, name: str) -> None:
        """Of a store or a verifier only its own files go."""
        path = self.locate(shelf, name)
        with claimed(writes=[path], follow_links=False):
            self._check_it_stands_alone(shelf, self.locate(shelf, name))
            if shelf in _OWNERS:
                delete_whole(path, _OWNERS[shelf])
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
            self._table.note_change(self._paths.show(path), "deleted")

    def before_deleting(self, shelf: Shelf, name: str) -> Deletion:
        path, refusal = self.locate(shelf, name), None
        try:
            with claimed(writes=[path], follow_links=False):
                self._check_it_stands_alone(shelf, path)
        except Conflict as error:
            refusal = self._paths.shorten(str(error))
        inside = [] if path.is_symlink() else [each for each in self.walk(path) if each != (shelf, name)]
        names = sorted(inner for _, inner in inside)
        return Deletion(
            refusal=refusal,
            dependents=dependents_of(shelf, path, self._paths, self._table),
            files=(len(names) if path.is_dir() and not path.is_symlink() else 1) if shelf == "files" else None,
            kept=[] if shelf == "files" else names[:_NAMED_KEPT],
        )

    def correct(
        self, name: str, identity: str, row: int, sample_id: str | None, label: Literal[0, 1] | None
    ) -> StoredRow:
        path = self._paths.existing(self.locate("stores", name))
        with claimed(writes=[path]):
            return StoredRow(row=row, **dict(correct_label(path, row, sample_id, label, identity)))

    def promote(self, name: str, version: int) -> Promotion:
        return promote_version(self._root, self.locate("verifiers", name).name, version)

    def _check_it_stands_alone(self, shelf: Shelf, path: Path) -> None:
        if path.is_symlink() and not owner_of(path):
            return
        check_owner(path, _OWNERS.get(shelf))
        if shelf != "files":
            return
        for inner_shelf, name in self.walk(path):
            if inner_shelf != "files":
                raise Conflict(f"{path} holds {name}, which is among the {inner_shelf}: delete that first")
        for folder, _, files in os.walk(path):
            if any(self._paths.is_private(Path(folder, name)) for name in files):
                raise Conflict(f"{path} holds the recorded traffic, which is deleted by itself")


def promote_version(data_dir: Path, name: str, version: int) -> Promotion:
    """It claims the verifier only against deletion, since going back must not wait for a job."""
    with claimed(reads=[data_dir / FOLDER / check_name(name)]):
        return Promotion(version=version, withdrawn=Desk(data_dir).promote(name, version))


def _check_upload(path: Path, overwrite: bool) -> None:
    if path.is_dir() or not nearest_existing(path.parent).is_dir():
        raise Conflict(f"{path} is a folder, or lies under a file")
    check_owner(path, writes=None)
    if path.exists() and not overwrite:
        raise Conflict(f"{path} exists already: add ?overwrite=true to replace it")
