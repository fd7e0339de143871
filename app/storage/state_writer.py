"""Appends samples and their states to a store."""

import fcntl
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self, get_args

import numpy as np
from numpy.typing import NDArray

from ..errors import Conflict, InvalidInput
from .files import MANIFEST, write_manifest
from .states import (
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
    StoreDtype,
    file_dtype,
    layer_file,
)
from .vectors import as_matrix


class StoreWriter:
    """Replaces the store at `path`, or with `resume` continues it. Only what `commit` has seen is part of it."""

    def __init__(
        self,
        path: Path,
        settings: Mapping[str, Any],
        *,
        resume: bool = False,
        store_dtype: StoreDtype = "float32",
        every: int = 0,
    ) -> None:
        """With `every` it takes replies for position all, and its `layer` files hold each sample's final token."""
        self.path = path
        self._files: dict[str, BinaryIO] = {}
        self._open = ExitStack()
        with self._open:
            self._lock()
            if resume:
                self.manifest = self._verified_manifest()
            else:
                self.manifest = Manifest(settings=dict(settings), store_dtype=store_dtype, every=every)
                self._clear()
            self._open = self._open.pop_all()

    def append(self, samples: Sequence[Sample], reply: Mapping[str, Any]) -> None:
        """`reply` is a `/predict` reply with a row per sample; its vectors are lists, base64 or arrays."""
        manifest, origin = self.manifest, Origin.of(reply)
        by_layer = {int(layer) % (origin.layer + 1): rows for layer, rows in reply.get("hidden_by_layer", {}).items()}
        by_layer[origin.layer] = reply["hidden"]
        tokens = self._tokens(samples, by_layer) if manifest.every else {}
        if tokens:
            by_layer = {layer: _last_tokens(rows) for layer, rows in tokens.items()}
        states = {layer_file(layer, manifest.store_dtype): as_matrix(rows) for layer, rows in by_layer.items()}
        token_files = {layer_file(layer, manifest.store_dtype, tokens=True): rows for layer, rows in tokens.items()}
        if "prompt_hidden" in reply:
            prompts = as_matrix(reply["prompt_hidden"])
            states[PROMPT] = prompts.repeat(len(samples) // len(prompts), axis=0)

        if manifest.origin is None:
            manifest.origin, manifest.layers = origin, sorted(by_layer)
            manifest.width = states[layer_file(origin.layer, manifest.store_dtype)].shape[1]
            manifest.files = {name: Extent() for name in (ROWS, *states, *token_files)}
        elif difference := manifest.origin.differs_from(origin):
            raise Conflict(f"These states do not belong in {self.path}: {difference}")
        shapes = {name: matrix.shape for name, matrix in states.items()}
        expected = {name: (len(samples), manifest.width) for name in manifest.files if name not in (ROWS, *token_files)}
        if shapes != expected:
            raise InvalidInput(f"{self.path} takes states of shape {expected}, and got {shapes}")

        states |= {name: np.vstack(rows) for name, rows in token_files.items()}
        contents = {name: self._stored(name, matrix) for name, matrix in states.items()}
        self._write(ROWS, "".join(f"{sample.model_dump_json()}\n" for sample in samples).encode())
        for name, content in contents.items():
            self._write(name, content)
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

    def _tokens(self, samples: Sequence[Sample], by_layer: Mapping[int, Any]) -> dict[int, list[NDArray[np.float32]]]:
        """A reader finds a sample's tokens by its `n_tokens`, so the two must agree."""
        expected = [-(-sample.n_tokens // self.manifest.every) for sample in samples]
        for rows in by_layer.values():
            if (counts := list(map(len, rows))) != expected:
                raise InvalidInput(f"{self.path} takes {expected} states of tokens for these samples, and got {counts}")
        if not (width := self.manifest.width or next((as_matrix(row[:1]).shape[1] for row in rows if len(row)), 0)):
            raise InvalidInput("Every answer was cut off before its first token: raise max_length")
        return {layer: [as_matrix(row).reshape(len(row), width) for row in rows] for layer, rows in by_layer.items()}

    def _stored(self, name: str, matrix: NDArray[np.float32]) -> bytes:
        try:
            with np.errstate(over="raise"):
                return matrix.astype(file_dtype(name)).tobytes()
        except FloatingPointError:
            raise InvalidInput(
                f"{self.path / name} cannot hold a state of {np.abs(matrix).max():.3g}: set store_dtype to float32"
            ) from None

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
        for name in (ROWS, *store.state_files):
            store.verify(name)
        return store.manifest

    def _clear(self) -> None:
        states = [layer_file("*", dtype, tokens=tokens) for dtype in get_args(StoreDtype) for tokens in (False, True)]
        old = [path for name in (ROWS, PROMPT, *states) for path in self.path.glob(name)]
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


def _last_tokens(rows: Sequence[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
    """Zeros for an answer that was cut off before its first token."""
    return [row[-1] if len(row) else np.zeros(row.shape[1], np.float32) for row in rows]
