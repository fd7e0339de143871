"""Reads the packed format: every document's ids end to end, and where each document starts."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..core.errors import InvalidInput
from .token_files import TokenFiles
from .windows import Window, Windowing

OFFSET_DTYPE = np.dtype("<i8")


class PackedDataset(Dataset[dict[str, torch.Tensor]]):
    """The windows that the `.pt` format would hold, in the same order, cut as they are asked for."""

    def __init__(self, output_prefix: str | os.PathLike[str]) -> None:
        self._files = TokenFiles(Path(output_prefix).absolute())
        manifest = self._files.read_manifest()
        settings = manifest["settings"]
        if settings["format"] != "packed":
            raise InvalidInput(f"{self._files.manifest} lists .pt shards, not packed ids")
        if not manifest["complete"]:
            raise InvalidInput(f"{self._files.manifest} is of a job that has not finished: resume it")
        for path, entry in zip((self._files.ids, self._files.offsets), manifest["files"], strict=True):
            if not path.is_file() or path.stat().st_size != entry["bytes"]:
                raise InvalidInput(f"{path} is missing, or not of the {entry['bytes']:,} bytes that the manifest lists")
        self._dtype = np.dtype(manifest["tokenizer"]["dtype"]).newbyteorder("<")
        self._windowing = Windowing(
            settings["max_length"],
            settings["overlap_size"],
            settings["label_overlap"],
            manifest["tokenizer"]["pad_token_id"],
        )
        self._window_ends = np.cumsum(self._windowing.count(np.diff(self.offsets)))

    @cached_property
    def ids(self) -> np.ndarray:
        return np.memmap(self._files.ids, self._dtype, "r")

    @cached_property
    def offsets(self) -> np.ndarray:
        """Document `i` is `ids[offsets[i] : offsets[i + 1]]`."""
        return np.memmap(self._files.offsets, OFFSET_DTYPE, "r")

    def __len__(self) -> int:
        return int(self._window_ends[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        document = np.searchsorted(self._window_ends, index, side="right")
        nth = index - (self._window_ends[document - 1] if document else 0)
        start = self.offsets[document] + nth * self._windowing.stride
        end = min(start + self._windowing.max_length, self.offsets[document + 1])
        rows = self._windowing.tensors([Window(self.ids[start:end], is_first=nth == 0)])
        return {name: tensor[0] for name, tensor in rows.items()}

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's workers map the files again; pickling a map would copy all of it."""
        return {name: value for name, value in vars(self).items() if name not in ("ids", "offsets")}
