"""Which files are the parts of a store or a verifier, and which are the server's. All others are the user's."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ...core.errors import Conflict, InvalidInput
from ...core.files import MANIFEST, temporary_name
from ...harnesses.options import REPORT, SAMPLES, holds_evaluation
from ...review import certificates
from ...store.states import GREEDY, PROMPT, ROWS, SKIPPED, is_store, own_files
from ...verifier.verifier import WEIGHTS
from ...verifier.versions import FOLDER, LIVE_FILES, VERSIONS

Owner = Literal["store", "verifier"]

JOBS_FOLDER, KEY_FILE = "jobs", "admin.key"
JOB_TABLE = Path(JOBS_FOLDER, "jobs.sqlite")
_THE_SERVERS = re.compile(r"jobs(/.*)?|admin\.key|traffic/traffic\.sqlite.*", re.DOTALL)
_OF_A_VERIFIER = (*LIVE_FILES, VERSIONS, "checkpoints", certificates.FILE)
_STATES = re.compile(r"(layer|tokens)_\d+\.f(16|32)")
_KEYSTONES: dict[Owner, str] = {"store": MANIFEST, "verifier": WEIGHTS}  # without it, the rest is nothing
DELETING: dict[Owner, str] = {"store": ".deleted-store", "verifier": ".deleted-verifier"}


def is_the_servers_name(name: str) -> bool:
    return bool(_THE_SERVERS.fullmatch(name))


def is_the_servers(path: Path, data_dir: Path) -> bool:
    return path.is_relative_to(data_dir) and is_the_servers_name(path.relative_to(data_dir).as_posix())


def data_dirs_above(path: Path) -> list[Path]:
    """A command may name a path in a data directory that it was not told of."""
    return [folder for folder in path.parents if (folder / JOB_TABLE).exists()]


def what_is(folder: Path) -> Owner | None:
    if folder.parent.name == FOLDER and (folder / WEIGHTS).exists():
        return "verifier"
    return "store" if is_store(folder) else None


def part_names(folder: Path, owner: Owner) -> set[str]:
    """Of what is directly in its folder, or may come to be."""
    if owner == "verifier":
        return set(_OF_A_VERIFIER)
    evaluation = (REPORT, SAMPLES) if holds_evaluation(folder) else ()
    return {MANIFEST, ROWS, PROMPT, SKIPPED, *evaluation, *(path.name for path in own_files(folder))}


def owner_of(path: Path) -> tuple[Owner, Path] | None:
    """The store or verifier that `path` is a part of."""
    for inner in (path, *path.parents[:-1]):
        if (owner := what_is(folder := inner.parent)) and not (folder / JOB_TABLE).exists():
            is_reserved = (inner.name == GREEDY and (inner == path or not path.exists())) or _STATES.fullmatch(
                inner.name
            )
            if inner.name in part_names(folder, owner) or (owner == "store" and is_reserved):
                return owner, folder
    return None


def check_owner(path: Path, writes: Owner | None) -> None:
    """A store or a verifier changes as a whole, and only by a writer of such things."""
    if any(is_the_servers(path, data_dir) for data_dir in data_dirs_above(path)):
        raise InvalidInput(f"{path} is the server's own: choose another name")
    if (found := owner_of(path)) and not writes == found[0] == "verifier":
        raise Conflict(f"{path} is part of the {found[0]} {found[1]}, which is replaced or deleted as a whole")
    if (owner := what_is(path)) not in (None, writes):
        raise Conflict(f"{path} is a {owner}: choose another name, or delete the {owner}")
    if writes == "verifier" and not found and not (path.parent / VERSIONS).exists():
        in_the_way = [name for name in LIVE_FILES if (path.parent / name).exists()]
        if in_the_way:
            raise Conflict(f"{path.parent / in_the_way[0]} is in the way, and is not part of a verifier")


def delete_whole(folder: Path, owner: Owner) -> None:
    """One rename ends it, so a kill leaves it whole or gone. Nothing here needs room on the disk."""
    if owner == "store" and holds_evaluation(folder):  # only the manifest says that these are ours
        remove(folder / name for name in (REPORT, SAMPLES))
    (folder / _KEYSTONES[owner]).rename(folder / DELETING[owner])
    finish_deleting(folder)


def finish_deleting(folder: Path) -> None:
    """Whatever else is in the folder stays, and then so does the folder."""
    for owner, marker in DELETING.items():
        if not (folder / marker).is_file():
            continue
        if not (folder / _KEYSTONES[owner]).exists():
            if owner == "store" and is_store(folder / GREEDY) and not (folder / GREEDY).is_symlink():
                delete_whole(folder / GREEDY, owner)
            elif owner == "store":
                finish_deleting(folder / GREEDY)
                with suppress(OSError):
                    (folder / GREEDY).rmdir()
            parts = [folder / name for name in part_names(folder, owner)]
            remove([*parts, *map(temporary_name, parts)])
        (folder / marker).unlink()
        with suppress(OSError):
            folder.rmdir()


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.is_symlink() or path.exists():
            path.unlink()
