"""Samples of a checkpoint, from which lasttoken makes the same fingerprint as when it loads the model itself."""

from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

_VALUES = 256
_ENTRY_FILES = ("model.safetensors", "pytorch_model.bin")


def weights_folder(model: str, revision: str | None, download_dir: str | None) -> Path | None:
    if Path(model).is_dir():
        return Path(model)
    for name in (f"{file}{ending}" for file in _ENTRY_FILES for ending in ("", ".index.json")):
        if isinstance(path := try_to_load_from_cache(model, name, download_dir, revision), str):
            return Path(path).parent
    return None


def weight_samples(folder: Path) -> list[bytes]:
    """The start of the middle row of each matrix, in float32."""
    return sorted({row[:_VALUES].float().numpy().tobytes() for row in _middle_rows(folder)})


def _middle_rows(folder: Path) -> Iterator[torch.Tensor]:
    def middle(shape: list[int]) -> tuple[int, ...]:
        return tuple(size // 2 for size in shape[:-1])

    if files := list(folder.glob("model*.safetensors")):
        for file in files:
            with safe_open(file, "pt") as stored:
                slices = map(stored.get_slice, stored.keys())
                yield from (part[middle(part.get_shape())] for part in slices if len(part.get_shape()) in (2, 3))
        return
    for file in folder.glob("pytorch_model*.bin"):
        tensors = torch.load(file, map_location="cpu", weights_only=True).values()
        yield from (tensor[middle(tensor.shape)] for tensor in tensors if tensor.ndim in (2, 3))
