"""Writes the two output formats, and remembers from where a later run can go on."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.files import atomic_write, checksum, open_private
from .batches import TextRange
from .encoder import Tokens
from .packed import OFFSET_DTYPE
from .tally import Tally
from .token_files import TokenFiles
from .windows import Window, Windowing

Entry = dict[str, Any]


@dataclass(frozen=True)
class ResumePoint:
    """A batch to do again, and how things stood before it. Everything earlier is on the disk."""

    span: TextRange
    before: Tally
    shards: int = 0
    """Finished ones, which may hold some of that batch's windows too."""


class Writer(ABC):
    """Touches no file before `open`."""

    def __init__(self, files: TokenFiles, checkpoint: ResumePoint, entries: list[Entry]) -> None:
        self.files = files
        self.checkpoint = checkpoint
        self.entries = entries[: checkpoint.shards]

    @abstractmethod
    def size(self, tally: Tally) -> int:
        """The bytes that this much output takes."""

    @abstractmethod
    def is_intact(self) -> bool:
        """Whether the files still hold all that the checkpoint counts on."""

    @abstractmethod
    def write(self, span: TextRange, before: Tally, tokens: Tokens, windows: Iterator[Window]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def open(self) -> None:  # noqa: B027
        pass

    def sync(self) -> None:  # noqa: B027
        """Makes the checkpoint true even if the power fails."""

    def close(self) -> None:  # noqa: B027
        pass

    def _list(self, path: Path, **more: int) -> None:
        self.entries.append({"name": path.name, "bytes": path.stat().st_size, "sha256": checksum(path), **more})


class ShardWriter(Writer):
    def __init__(
        self, files: TokenFiles, checkpoint: ResumePoint, entries: list[Entry], windowing: Windowing, chunk_size: int
    ) -> None:
        super().__init__(files, checkpoint, entries)
        self._windowing = windowing
        self._chunk_size = chunk_size
        self._waiting: list[Window] = []

    def size(self, tally: Tally) -> int:
        return tally.windows * self._windowing.max_length * 2 * torch.int64.itemsize

    def is_intact(self) -> bool:
        return all(_size(self.files.shard(index)) == entry["bytes"] for index, entry in enumerate(self.entries))

    def write(self, span: TextRange, before: Tally, tokens: Tokens, windows: Iterator[Window]) -> None:
        saved_already = max(len(self.entries) * self._chunk_size - before.windows, 0)
        for window in islice(windows, saved_already, None):
            self._waiting.append(window)
            if len(self._waiting) == self._chunk_size:
                self._save_shard()
                self.checkpoint = ResumePoint(span, before, len(self.entries))

    def finish(self) -> None:
        if self._waiting:
            self._save_shard()

    def _save_shard(self) -> None:
        path = self.files.shard(len(self.entries))
        with atomic_write(path) as file:
            torch.save(self._windowing.tensors(self._waiting), file)
        self._list(path, windows=len(self._waiting))
        self._waiting.clear()


class PackedWriter(Writer):
    """Appends to two `.part` files, which get their real names at the end."""

    def __init__(self, files: TokenFiles, checkpoint: ResumePoint, dtype: np.dtype) -> None:
        super().__init__(files, checkpoint, [])
        self._dtype = dtype
        self._parts = {path: path.with_name(f"{path.name}.part") for path in (files.ids, files.offsets)}
        self._open: list[Any] = []

    def size(self, tally: Tally) -> int:
        return sum(self._sizes(tally).values())

    def is_intact(self) -> bool:
        sizes = self._sizes(self.checkpoint.before)
        return not self.checkpoint.before.tokens or all(
            max(_size(path), _size(part)) >= sizes[path] for path, part in self._parts.items()
        )

    def open(self) -> None:
        for path, size in self._sizes(self.checkpoint.before).items():
            with suppress(FileNotFoundError):
                path.replace(self._parts[path])
            self._open.append(open_private(self._parts[path], "ab"))
            self._open[-1].truncate(size)  # for a new file this writes the first offset, 0

    def write(self, span: TextRange, before: Tally, tokens: Tokens, windows: Iterator[Window]) -> None:
        for file, values in zip(
            self._open, (tokens.ids, (before.tokens + tokens.document_ends).astype(OFFSET_DTYPE)), strict=True
        ):
            file.write(values)
            file.flush()
        self.checkpoint = ResumePoint(span, before)

    def sync(self) -> None:
        for file in self._open:
            os.fsync(file.fileno())

    def finish(self) -> None:
        self.sync()
        for path, part in self._parts.items():
            self._list(part.replace(path))

    def close(self) -> None:
        for file in self._open:
            with suppress(OSError):  # only a failed write leaves anything to flush
                file.close()

    def _sizes(self, tally: Tally) -> dict[Path, int]:
        return {
            self.files.ids: tally.tokens * self._dtype.itemsize,
            self.files.offsets: (tally.documents + 1) * OFFSET_DTYPE.itemsize,
        }


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
