"""Tells whether a job's outputs are still the ones that it wrote. Only content counts, since a folder may move."""

import hashlib
import os
from pathlib import Path

from ..core.errors import InvalidInput
from ..store.states import Manifest, is_store

STAMPED_OUTPUTS = 4  # where there are more, the last is a manifest with the others' checksums
_END_BYTES = 2**14


def stamps_of(data_dir: Path, outputs: list[str]) -> dict[str, str]:
    return {name: stamp(data_dir / name) for name in outputs[-STAMPED_OUTPUTS:]}


def stamp(path: Path) -> str:
    """Of a store, its checksums, which a corrected label leaves alone. Of any other file, its size and two ends."""
    digest = hashlib.sha256()
    try:
        if is_store(path):
            digest.update(Manifest.read(path).model_dump_json(include={"files"}).encode())
        else:
            for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
                digest.update(_ends(file) if file.is_file() else b"")
    except (OSError, InvalidInput):
        return "unreadable"
    return digest.hexdigest()[:16]


def _ends(path: Path) -> bytes:
    with path.open("rb") as file:
        start, size = file.read(_END_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(size - _END_BYTES, 0))
        return b"%d %b%b" % (size, start, file.read())
