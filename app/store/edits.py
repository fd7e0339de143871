"""New labels for a store's states: one at a time, or all at once."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from ..core.errors import Conflict, InvalidInput, NotFound
from ..core.files import MANIFEST, atomic_write, locked, make_folder, open_private, swap
from .pages import Search, read_page
from .states import GREEDY, ROWS, SKIPPED, Extent, Manifest, Sample, StateStore, is_store, own_files


def correct_label(
    path: Path, row: int, sample_id: str | None, label: Literal[0, 1] | None, identity: str | None = None
) -> Sample:
    """The manifest holds it, so that one rename makes the change whatever the store's size."""
    with locked(path):
        store = StateStore(path)
        if identity not in (None, store.identity):
            raise Conflict(f"{path} has been replaced since that row was read: load it again")
        if row >= len(store):
            raise NotFound(f"{path} has no row {row}: its last is {len(store) - 1}")
        ((_, sample),), _ = read_page(store, Search(), row, 1)
        if sample_id not in (None, sample.id):
            raise Conflict(f"Row {row} of {path} has the id {sample.id!r:.80}: the store has been replaced")
        if sample.hit_cap:
            raise InvalidInput(f"Row {row} was cut off, and such an answer has no label")
        store.manifest.count(sample.label, -1)
        store.manifest.count(label, 1)
        store.manifest.corrections[row] = label
        store.manifest.write(path)
    sample.correct(label)
    return sample


def copy_store(store: StateStore, folder: Path, samples: Iterable[Sample], settings: Mapping[str, Any]) -> None:
    """The states are hard links where the disk has them, so a copy costs only its rows."""
    make_folder(folder)
    for name in store.state_files:
        _link_or_copy(store.whole(name), folder / name)
    if (store.path / SKIPPED).is_file():
        _link_or_copy(store.whole(SKIPPED), folder / SKIPPED)
    anew = {"rows": 0, "right": 0, "wrong": 0, "marks": [], "corrections": {}, "settings": dict(settings)}
    anew |= {"identity": Manifest().identity, "files": store.manifest.files | {ROWS: Extent()}}
    manifest = store.manifest.model_copy(update=anew)
    with atomic_write(folder / ROWS) as file:
        file.writelines(map(manifest.add, samples))
    manifest.write(folder)


@contextmanager
def replacing_store(path: Path) -> Iterator[Path]:
    """Yields a hidden folder that takes the place of `path` in one step once the block ends well.

    Its name is the same each time, so a resumed run clears what a killed one left.
    """
    staging = path.with_name(f".{path.name}.tmp")
    make_folder(staging)
    with locked(staging), ExitStack() as held:
        held.callback(shutil.rmtree, staging, ignore_errors=True)
        for left in staging.iterdir():
            shutil.rmtree(left) if left.is_dir() and not left.is_symlink() else left.unlink()
        if replaces := path.is_dir() and any(path.iterdir()):
            held.enter_context(locked(path))
            _keep_foreign_files(path, staging)
        yield staging
        swap(staging, path) if replaces else staging.replace(path)


def _keep_foreign_files(store: Path, staging: Path) -> None:
    if not is_store(store):
        raise Conflict(f"{store} is in the way, and is not a state store")
    Manifest.read(store)  # a newer version's files are not known
    greedy = store / GREEDY
    own = {folder: {MANIFEST, *(path.name for path in own_files(folder))} for folder in (store, greedy)}
    if greedy.is_symlink() or greedy.is_file():  # the new store needs a folder there
        own[store].add(GREEDY)
    shutil.copytree(
        store,
        staging,
        symlinks=True,
        ignore=lambda folder, _: own.get(Path(folder), ()),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        with Path(source).open("rb") as original, open_private(Path(target), "wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
