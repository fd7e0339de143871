"""Appends samples and their states to a store."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ..core.errors import Conflict, InvalidInput
from ..core.files import MANIFEST, atomic_path, locked, make_folder, open_private
from .states import (
    GREEDY,
    PROMPT,
    ROWS,
    Extent,
    Manifest,
    Origin,
    Sample,
    StateStore,
    StoreDtype,
    file_dtype,
    layer_file,
    own_files,
)

Matrix = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class States:
    """Those of some samples, in their order."""

    origin: Origin
    layers: Mapping[int, Any]
    """By layer, the last included: `[samples, width]`, or for a store of tokens a `[tokens, width]` for each."""
    prompts: Matrix | None = None  # [samples, width]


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
        """With `every` it takes the states of tokens, and its `layer` files hold each sample's final token."""
        self.path = path
        self._files: dict[str, BinaryIO] = {}
        self._open = ExitStack()
        with self._open:
            self._lock()
            if resume:
                self.manifest = self._verified_manifest()
            else:
                self.manifest = Manifest(
                    settings=dict(settings), store_dtype=store_dtype, every=every, right=0, wrong=0
                )
                self._clear()
            self._open = self._open.pop_all()

    def append(self, samples: Sequence[Sample], given: States) -> None:
        manifest, origin = self.manifest, given.origin
        tokens = self._tokens(samples, given.layers) if manifest.every else {}
        by_layer = {layer: _last_tokens(rows) for layer, rows in tokens.items()} or given.layers
        states = {
            layer_file(layer, manifest.store_dtype): np.asarray(rows, np.float32) for layer, rows in by_layer.items()
        }
        token_files = {layer_file(layer, manifest.store_dtype, tokens=True): rows for layer, rows in tokens.items()}
        if given.prompts is not None:
            states[PROMPT] = np.asarray(given.prompts, np.float32)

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
        rows = self._file(ROWS)
        for name, content in contents.items():
            self._file(name).write(content)
            manifest.files[name].extend(content)
        rows.writelines(map(manifest.add, samples))

    def commit(self, cursor: Mapping[str, Any] | None = None, *, complete: bool = False) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        self.manifest.cursor, self.manifest.complete = dict(cursor or {}), complete
        self.manifest.write(self.path)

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
        if not (width := self.manifest.width or next((row.shape[1] for row in rows if len(row)), 0)):
            raise InvalidInput("Every answer was cut off before its first token: raise max_length")
        return {layer: [row.reshape(len(row), width) for row in rows] for layer, rows in by_layer.items()}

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
        make_folder(self.path)
        self._open.enter_context(locked(self.path))

    def _verified_manifest(self) -> Manifest:
        store = StateStore(self.path)
        for name in (ROWS, *store.state_files):
            store.verify(name)
        return store.manifest

    def _clear(self) -> None:
        old = own_files(self.path)
        if (self.path / MANIFEST).exists():
            Manifest.read(self.path)  # another format's folder is not ours to replace
        elif old:
            raise Conflict(f"{old[0]} is in the way, and is not part of a state store")
        self.commit()
        for path in old:
            path.unlink()
        if (self.path / GREEDY / MANIFEST).exists():
            StoreWriter(self.path / GREEDY, {}).__exit__()  # empties it

    def _file(self, name: str) -> BinaryIO:
        if name not in self._files:
            path = self.path / name
            if path.exists() and path.stat().st_nlink > 1:  # a relabelled store shares it
                with atomic_path(path) as own:
                    shutil.copyfile(path, own)
            self._files[name] = self._open.enter_context(open_private(path, "ab"))
            self._files[name].truncate(self.manifest.files[name].bytes)
        return self._files[name]


def _last_tokens(rows: Sequence[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
    """Zeros for an answer that was cut off before its first token."""
    return [row[-1] if len(row) else np.zeros(row.shape[1], np.float32) for row in rows]
