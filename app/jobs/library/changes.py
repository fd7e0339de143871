"""Deleting from the library, and correcting a label in it."""

import errno
import secrets
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from ...core.errors import Conflict
from ...core.files import locked_folder
from ...store.edits import correct_label
from ...store.states import GREEDY, is_store
from ...verifier.verifier import FOLDER, WEIGHTS
from ..confinement import JOBS_FOLDER, ConfinedPaths
from ..supervisor import Supervisor
from .entries import Shelf, StoredRow
from .listing import Shelves


class Library(Shelves):
    def __init__(self, paths: ConfinedPaths, supervisor: Supervisor) -> None:
        super().__init__(paths)
        self._supervisor = supervisor
        self._trash = paths.data_dir / JOBS_FOLDER / "trash"
        shutil.rmtree(self._trash, ignore_errors=True)  # what a killed server left half deleted

    def delete(self, shelf: Shelf, name: str) -> None:
        """A folder goes with one rename, so that it is either whole or gone."""
        path = self.locate(shelf, name)
        self._check_it_stands_alone(shelf, path)
        is_folder, discarded = path.is_dir() and not path.is_symlink(), None
        # The lock is a command's, which no job table knows of.
        with self._supervisor.unused(path), locked_folder(path) if is_folder else nullcontext():
            if is_folder:
                discarded = self._discard(path)
            else:
                path.unlink()
            self._supervisor.table.note_change(self._paths.show(path), "deleted")
        if discarded:
            shutil.rmtree(discarded)

    def correct(self, name: str, row: int, sample_id: str | None, label: Literal[0, 1] | None) -> StoredRow:
        path = self._paths.existing(self.locate("stores", name))
        with self._supervisor.unused(path):
            return StoredRow(row=row, **dict(correct_label(path, row, sample_id, label)))

    def _check_it_stands_alone(self, shelf: Shelf, path: Path) -> None:
        shown = self._paths.show(path)
        owner = self._owner(path if shelf == "files" else path.parent)
        if owner and (shelf == "files" or path.name == GREEDY):
            raise Conflict(f"{shown} is part of the {owner}: delete that as a whole")
        if shelf == "verifiers" or path.is_symlink():
            return
        for inner_shelf, name in self.walk(path):
            if (inner_shelf, name) != (shelf, shown) and (inner_shelf != "files" or shelf == "stores"):
                raise Conflict(f"{shown} holds {name}, which is among the {inner_shelf}: delete that first")

    def _owner(self, path: Path) -> str | None:
        """The store or verifier that `path` is, or that could not do without it."""
        verifiers = self._root / FOLDER
        if (
            verifiers in path.parents
            and (verifiers / (name := path.relative_to(verifiers).parts[0]) / WEIGHTS).exists()
        ):
            return f"verifier {name}"
        stores = [
            each for each in (path.parent, path) if each != self._root and not each.is_symlink() and is_store(each)
        ]
        return f"store {self._paths.show(stores[0])}" if stores else None

    def _discard(self, folder: Path) -> Path:
        name = f".deleted-{secrets.token_hex(6)}"
        self._trash.mkdir(exist_ok=True)
        try:
            return folder.rename(self._trash / name)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return folder.rename(folder.with_name(name))  # it is on a disk of its own
