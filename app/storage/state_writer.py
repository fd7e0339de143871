"""Appends samples and their states to a store."""

import base64
import fcntl
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import Conflict, InvalidInput
from .files import MANIFEST, write_manifest
from .states import (
    FLOAT,
    FORMAT,
    GREEDY,
    PROMPT,
    ROWS,
    VERSION,
    Extent,
    Manifest,
    Origin,
    Sample,
    StateStore,
    layer_file,
)


class StoreWriter:
    """Replaces the store at `path`, or with `resume` continues it. Only what `commit` has seen is part of it."""

    def __init__(self, path: Path, settings: Mapping[str, Any], *, resume: bool = False) -> None:
        self.path = path
        self._files: dict[str, BinaryIO] = {}
        self._open = ExitStack()
        with self._open:
            self._lock()
            if resume:
                self.manifest = self._verified_manifest()
            else:
                self.manifest = Manifest(settings=dict(settings))
                self._clear()
            self._open = self._open.pop_all()

    def append(self, samples: Sequence[Sample], reply: Mapping[str, Any]) -> None:
        """`reply` is a `/predict` reply with a row per sample; its vectors are lists, base64 or arrays."""
        origin = Origin.model_validate(reply)
        by_layer = {int(layer) % (origin.layer + 1): rows for layer, rows in reply.get("hidden_by_layer", {}).items()}
        by_layer[origin.layer] = reply["hidden"]
        states = {layer_file(layer): _matrix(rows) for layer, rows in by_layer.items()}
        if "prompt_hidden" in reply:
            prompts = _matrix(reply["prompt_hidden"])
            states[PROMPT] = prompts.repeat(len(samples) // len(prompts), axis=0)

        manifest = self.manifest
        if manifest.origin is None:
            manifest.origin, manifest.layers = origin, sorted(by_layer)
            manifest.width = states[layer_file(origin.layer)].shape[1]
            manifest.files = {name: Extent() for name in (ROWS, *states)}
        elif difference := manifest.origin.differs_from(origin):
            raise Conflict(f"These states do not belong in {self.path}: {difference}")
        shapes = {name: matrix.shape for name, matrix in states.items()}
        expected = {name: (len(samples), manifest.width) for name in manifest.files if name != ROWS}
        if shapes != expected:
            raise InvalidInput(f"{self.path} takes states of shape {expected}, and got {shapes}")

        self._write(ROWS, "".join(f"{sample.model_dump_json()}\n" for sample in samples).encode())
        for name, matrix in states.items():
            self._write(name, matrix.tobytes())
        manifest.rows += len(samples)

    def commit(self, cursor: Mapping[str, Any] | None = None, *, complete: bool = False) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        self.manifest.cursor, self.manifest.complete = dict(cursor or {}), complete
        write_manifest(self.path / MANIFEST, FORMAT, VERSION, self.manifest.model_dump(mode="json"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def _lock(self) -> None:
        if self.path.name == GREEDY and self.path.is_symlink():
            raise Conflict(f"{self.path} is a link, where the store needs a folder of its own")
        self.path.mkdir(parents=True, exist_ok=True)
        folder = os.open(self.path, os.O_RDONLY)
        self._open.callback(os.close, folder)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"Another run is writing {self.path}") from None

    def _verified_manifest(self) -> Manifest:
        store = StateStore(self.path)
        for name in (ROWS, PROMPT, *map(layer_file, store.layers)):
            if name in store.manifest.files:
                store.verify(name)
        return store.manifest

    def _clear(self) -> None:
        old = [path for name in (ROWS, PROMPT, layer_file("*")) for path in self.path.glob(name)]
        if (self.path / MANIFEST).exists():
            Manifest.read(self.path)  # another format's folder is not ours to replace
        elif old:
            raise Conflict(f"{old[0]} is in the way, and is not part of a state store")
        self.commit()
        for path in old:
            path.unlink()
        if (self.path / GREEDY / MANIFEST).exists():
            StoreWriter(self.path / GREEDY, {}).__exit__()  # empties it

    def _write(self, name: str, data: bytes) -> None:
        extent = self.manifest.files[name]
        if name not in self._files:
            self._files[name] = self._open.enter_context((self.path / name).open("ab"))
            self._files[name].truncate(extent.bytes)
        self._files[name].write(data)
        extent.bytes += len(data)
        extent.crc32 = zlib.crc32(data, extent.crc32)


def _matrix(rows: Sequence[Any]) -> NDArray[np.float32]:
    return np.array(
        [np.frombuffer(base64.b64decode(row), FLOAT) if isinstance(row, str) else row for row in rows], FLOAT
    )
