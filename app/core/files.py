"""What every stored format shares: atomic writes, checksums and versioned manifests."""

import ctypes
import errno
import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .errors import Conflict, InvalidInput, NotFound, TooLarge

MANIFEST = "manifest.json"
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700  # they hold users' prompts and answers
LOCK_WAIT_SECONDS = 0.25  # to look whether a lock is free is to hold it for a moment
_WORKING_DIRECTORY, _EXCHANGE = -100, 2  # AT_FDCWD, and RENAME_EXCHANGE or RENAME_SWAP


def make_folder(path: Path) -> None:
    """It and those above it, each for its owner alone. `Path.mkdir` would leave the upper ones open."""
    for folder in reversed([each for each in (path, *path.parents) if not each.is_dir()]):
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)


def open_private(path: Path, mode: str, buffering: int = -1) -> Any:
    """As `open`, but a new file is for its owner alone."""
    return open(path, mode, buffering, opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE))


def temporary_name(path: Path) -> Path:
    """The same each time, so a resumed run overwrites what a killed one left. One writer per path."""
    return path.with_name(f".{path.name}.tmp")


@contextmanager
def atomic_path(path: Path, *, private: bool = True) -> Iterator[Path]:
    """Yields a temporary name that becomes `path` once the block ends well, and stays so after a power cut."""
    make_folder(path.parent) if private else path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    temporary.unlink(missing_ok=True)
    try:
        temporary.touch(PRIVATE_FILE if private else 0o666)
        yield temporary
        _sync(temporary)
        temporary.replace(path)
        with suppress(OSError):  # not every system can sync a folder
            _sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path, *, private: bool = True) -> Iterator[BinaryIO]:
    with atomic_path(path, private=private) as temporary, temporary.open("wb") as file:
        yield file


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, *, to_read: bool = False) -> Iterator[None]:
    """Readers share a file or a folder, and a writer has it alone. filelock has no shared lock on a given path."""
    import fcntl  # not on Windows

    descriptor, deadline = os.open(path, os.O_RDONLY), time.monotonic() + LOCK_WAIT_SECONDS
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, (fcntl.LOCK_SH if to_read else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Conflict(f"Another run is reading or writing {path}")
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def swap(first: Path, second: Path) -> None:
    """Two folders trade names in one step, which `os` has no call for."""
    libc, names = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if hasattr(libc, "renamex_np"):  # macOS
        failed = libc.renamex_np(*names, _EXCHANGE)
    else:
        failed = libc.renameat2(_WORKING_DIRECTORY, names[0], _WORKING_DIRECTORY, names[1], _EXCHANGE)
    if failed:
        cause = os.strerror(ctypes.get_errno())
        raise InvalidInput(f"This file system cannot replace {second} in one step ({cause}): choose a new name")


def relative_to(folder: Path, text: str) -> str:
    """The paths in `text` that lie in `folder` become relative to it."""
    return re.sub(rf"(?<![\w./-]){re.escape(str(folder))}/(?=[^\s/])", "", text)


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    """Libraries wrap a full disk in errors of their own, so this looks along the whole chain."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                if getattr(cause, "errno", None) == code or f"(os error {code})" in str(cause):
                    raise TooLarge(f"The disk is full ({os.strerror(code)}). Make room, then resume") from error
            cause = cause.__context__
        if isinstance(error, OSError) and error.filename:
            raise InvalidInput(f"{error.filename}: {error.strerror}") from error
        raise


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def checksum(path: Path) -> str:
    """SHA-256, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(path: Path, format_name: str, version: int, content: Mapping[str, Any]) -> None:
    write_json(path, {"format": format_name, "version": version, **content})


def read_manifest(path: Path, format_name: str, newest_version: int) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"No {format_name} here: {path} does not exist") from None
    except (ValueError, IsADirectoryError) as error:
        raise InvalidInput(f"{path} is not a {format_name} manifest: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != format_name:
        raise InvalidInput(f"{path} is not a {format_name} manifest")
    check_version(path, manifest.get("version"), newest_version)
    return manifest


def check_version(path: Path, version: Any, newest_version: int) -> None:
    if not isinstance(version, int) or version > newest_version:
        raise InvalidInput(
            f"{path} has format version {version}, and this lasttoken reads up to {newest_version}: upgrade lasttoken"
        )


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def free_bytes(path: Path) -> int:
    """On the disk where `path` is or will be."""
    return shutil.disk_usage(nearest_existing(path)).free


def find_files(pattern: Path) -> list[Path]:
    """The file itself, or those under a folder, or those that a glob matches; sorted, without hidden ones."""
    if pattern.is_file():
        return [pattern]
    fixed = next(folder for folder in (pattern, *pattern.parents) if folder.is_dir())
    wildcards = "**/*" if fixed == pattern else str(pattern.relative_to(fixed))
    names = glob.glob(wildcards, root_dir=fixed, recursive=True)  # noqa: PTH207 (Path.glob includes hidden files)
    files = sorted(path for name in names if (path := fixed / name).is_file())
    if not files:
        raise InvalidInput(f"{pattern} holds no files" if fixed == pattern else f"No file matches {pattern}")
    return files
