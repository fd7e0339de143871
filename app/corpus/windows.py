"""How a document's ids become overlapping training windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

IGNORED = -100


@dataclass(frozen=True)
class Window:
    ids: np.ndarray
    is_first: bool
    """Of its document, so that it repeats nothing."""


@dataclass(frozen=True)
class Windowing:
    max_length: int
    overlap_size: int
    label_overlap: bool
    pad_token_id: int

    @property
    def stride(self) -> int:
        return self.max_length - self.overlap_size

    def count(self, lengths: np.ndarray) -> np.ndarray:
        """Windows for documents of these lengths. The last is the first one that reaches the document's end."""
        return 1 + -(-np.maximum(lengths - self.max_length, 0) // self.stride)

    def tensors(self, windows: Sequence[Window]) -> dict[str, torch.Tensor]:
        """int64 [windows, max_length]. Padding is known by length, never by id: it may be the end token."""
        input_ids = np.full((len(windows), self.max_length), self.pad_token_id, np.int64)
        labels = np.full_like(input_ids, IGNORED)
        for row, window in enumerate(windows):
            repeated = 0 if window.is_first or self.label_overlap else self.overlap_size
            input_ids[row, : len(window.ids)] = window.ids
            labels[row, repeated : len(window.ids)] = window.ids[repeated:]
        return {"input_ids": torch.from_numpy(input_ids), "labels": torch.from_numpy(labels)}
