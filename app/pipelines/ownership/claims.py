"""Who is using a path.

A reader holds a shared lock on what it reads. A writer holds a lock file beside what it writes, since that may not
exist yet. Each takes its own lock before it looks for the other's, and both end with the process, however it ends.
A job that is only queued has no process, so the job table speaks for it.
"""

import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from ...core.errors import Conflict
from ...core.files import LOCK_WAIT_SECONDS, PRIVATE_FILE, locked, make_folder, overlap, temporary_name
from .owners import DELETING, JOB_TABLE, data_dirs_above, finish_deleting, remove, what_is

_LOCK_ENDING = ".lasttoken-lock"
_LOCKED_OUTPUTS = 4  # where there are more, they are shards, and the first is their manifest
_SHARD = re.compile(r"(_[0-9]+\.pt|\.(ids|offsets)(\.part)?)$")


@contextmanager
def claimed(
    reads: Sequence[Path] = (), writes: Sequence[Path] = (), *, is_queued: bool = False, follow_links: bool = True
) -> Iterator[None]:
    """Raises `Conflict` unless all are free, and keeps them so. A job that `is_queued` has had its turn kept."""
    writes = list(
        dict.fromkeys(
            path.parent.resolve() / path.name if path.is_symlink() and not follow_links else path.resolve()
            for path in writes
        )
    )
    reads = [path for path in {*map(Path.resolve, reads)} if not any(overlap(path, each) for each in writes)]
    with ExitStack() as held:
        try:
            own = {held.enter_context(_writing(path)) for path in writes[:_LOCKED_OUTPUTS]}
        finally:
            if not is_queued:  # first, since it can name the job that holds a lock
                _check_jobs(writes)
        for path in dict.fromkeys(chain.from_iterable(map(_around, writes))):
            if _is_held(path) or (_lock_file(path) not in own and _is_held(_lock_file(path))):
                raise _in_use(path)
        for path in reads:
            if path.is_file() or path.is_dir():
                with suppress(OSError):  # reading it will say why it cannot be opened
                    held.enter_context(locked(path, to_read=True))
            if busy := next((each for each in (path, *path.parents[:-1]) if _is_held(_lock_file(each))), None):
                raise _in_use(busy)
        for path in writes[:_LOCKED_OUTPUTS]:
            if not path.is_symlink():
                finish_deleting(path)
        yield


def clear_remains(data_dir: Path) -> None:
    """Of uploads, runs and deletions that were killed."""
    for folder, _, names in os.walk(data_dir):
        written = [
            name[1:].removesuffix(_LOCK_ENDING) for name in names if name[0] == "." and name.endswith(_LOCK_ENDING)
        ]
        for path in (Path(folder, name) for name in written if name):
            with suppress(Conflict, OSError), _writing(path):
                remove([temporary_name(path)])
        if any(marker in names for marker in DELETING.values()):
            with suppress(Conflict, OSError), _writing(Path(folder)):
                finish_deleting(Path(folder))


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    missing = [folder for folder in path.parents if not folder.exists()]
    lock = FileLock(_lock_file(path), LOCK_WAIT_SECONDS, PRIVATE_FILE, thread_local=False, poll_interval=0.01)
    try:
        make_folder(path.parent)
        lock.acquire()
    except Timeout:
        raise _in_use(path) from None
    except OSError:  # the disk is full, or only the output itself may be written to
        pass
    try:
        yield _lock_file(path)
    finally:
        if lock.is_locked:
            _lock_file(path).unlink(missing_ok=True)
            lock.release()
        with suppress(OSError):
            for folder in missing:
                folder.rmdir()


def _around(path: Path) -> Iterator[Path]:
    """All whose use would be disturbed by a change to `path`."""
    yield from (path, _manifest_of(path))
    data_dirs = data_dirs_above(path)
    # Further up, a lock may be another program's.
    yield from (each for each in path.parents if what_is(each) or any(top in each.parents for top in data_dirs))
    if not (path.is_symlink() or (path / JOB_TABLE).exists()):
        for folder, folders, files in os.walk(path):
            for name in (*folders, *files):
                yield Path(folder, name[1:].removesuffix(_LOCK_ENDING) if name.endswith(_LOCK_ENDING) else name)


def _check_jobs(writes: Sequence[Path]) -> None:
    for data_dir in {
        data_dir for folder in {path.parent for path in writes} for data_dir in data_dirs_above(folder / "_")
    }:
        uses = []
        # A table of an older version has no such view, and one that is damaged has no job that could run.
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(data_dir / JOB_TABLE, timeout=30)) as table:
            uses = table.execute("SELECT id, state, path FROM uses").fetchall()
        for job_id, state, name in uses:
            used = {data_dir / name, (data_dir / name).resolve()}
            for path in writes:
                if _manifest_of(path) in used or any(overlap(path, each) for each in used):
                    raise Conflict(f"{path} is in use by job {job_id}, which is {state}: wait for it, or cancel it")


def _manifest_of(path: Path) -> Path:
    """A tokenized corpus is claimed by its manifest, since its shards are not known beforehand."""
    return path.parent / _SHARD.sub(".manifest.json", path.name)


def _lock_file(path: Path) -> Path:
    return path.parent / f".{path.name}{_LOCK_ENDING}"


def _is_held(path: Path) -> bool:
    try:
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            with locked(path):
                pass
    except Conflict:
        return True
    except OSError:
        pass
    return False


def _in_use(path: Path) -> Conflict:
    return Conflict(f"Another run is reading or writing {path}")
