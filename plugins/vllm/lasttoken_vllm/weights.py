"""Samples of a checkpoint, from which lasttoken makes the same fingerprint as when it loads the model itself."""

import json
import re
import zlib
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

_VALUES = 256
# Of a checkpoint with more matrices than the first, about as many as the second are read among its experts'.
_MOST_MATRICES, _SAMPLED_EXPERTS = 40_000, 4096
_OF_AN_EXPERT = re.compile(r"experts\.\d+\.")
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


def weights_digest(samples: list[bytes], shape: list[Any], vocabulary: dict[str, int]) -> str:
    return sha256(json.dumps([shape, sorted(vocabulary.items())]).encode() + b"".join(samples)).hexdigest()[:16]


def _middle_rows(folder: Path) -> Iterator[torch.Tensor]:
    def middle(shape: list[int]) -> tuple[int, ...]:
        return tuple(size // 2 for size in shape[:-1])

    shapes: dict[Path, dict[str, list[int]]] = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            found = {name: stored.get_slice(name).get_shape() for name in stored.offset_keys()}
        shapes[file] = {name: shape for name, shape in found.items() if len(shape) in (2, 3)}
    count = sum(map(len, shapes.values()))
    stride = count // _SAMPLED_EXPERTS if count > _MOST_MATRICES else 1
    for file, matrices in shapes.items():
        with safe_open(file, "pt") as stored:
            for name, shape in matrices.items():
                if not (_OF_AN_EXPERT.search(name) and zlib.crc32(name.encode()) % stride):
                    yield stored.get_slice(name)[middle(shape)]
    for file in [] if shapes else folder.glob("pytorch_model*.bin"):
        tensors = torch.load(file, map_location="cpu", weights_only=True).values()
        yield from (tensor[middle(tensor.shape)] for tensor in tensors if tensor.ndim in (2, 3))
