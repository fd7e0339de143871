"""A cheap fingerprint of a model, the same under any name, path, sharding or serving precision."""

import json
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..core.errors import LoadFailed
from .spec import describe_config

_SAMPLED_VALUES = 256
_SHAPE_FIELDS = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")


def fingerprint(samples: Iterable[bytes], config: Any, vocabulary: dict[str, int], quantize: str | None = None) -> str:
    """Stored with states and verifiers: a change to this recipe orphans them all.

    Weights rounded at load are other weights. The fingerprint says how in plain sight, for the messages that quote it.
    """
    text_config = config.get_text_config(decoder=True)
    shape = [getattr(text_config, name, None) for name in _SHAPE_FIELDS]
    weights = sha256(json.dumps([shape, sorted(vocabulary.items())]).encode())
    # A set without names: saving a model again may rename tensors or drop a tied copy.
    for sample in sorted(set(samples)):
        weights.update(sample)
    description = sha256(json.dumps(describe_config(text_config), sort_keys=True).encode())
    rounding = f".{quantize}" if quantize else ""
    return f"{weights.hexdigest()[:16]}{rounding}-{description.hexdigest()[:8]}"


def weight_samples(folder: Path) -> list[bytes]:
    samples = [row.flatten()[:_SAMPLED_VALUES].float().numpy().tobytes() for row in _middle_rows(folder)]
    if not samples:
        raise LoadFailed(f"Cannot identify the model: {folder} has no model*.safetensors or pytorch_model*.bin")
    return samples


def _middle_rows(folder: Path) -> Iterator[torch.Tensor]:
    """One row of each matrix, as the checkpoint stores it."""
    files = list(folder.glob("model*.safetensors"))
    for file in files:
        with safe_open(file, "pt") as tensors:
            for part in map(tensors.get_slice, tensors.keys()):
                if len(shape := part.get_shape()) in (2, 3):
                    yield part[tuple(size // 2 for size in shape[:-1])]
    for file in [] if files else folder.glob("pytorch_model*.bin"):
        for tensor in torch.load(file, map_location="cpu", weights_only=True).values():
            if tensor.ndim in (2, 3):
                yield tensor[tuple(size // 2 for size in tensor.shape[:-1])].clone()
