"""A cheap fingerprint of a model, the same under any name, path, sharding or serving precision.

It is stored with states and verifiers: a change to how any part is made orphans them all.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..core.errors import LoadFailed
from .spec import describe_config
from .text import TextCodec

_SAMPLED_VALUES = 256
_SHAPE_FIELDS = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")
# Of a checkpoint with more matrices than the first, about as many as the second are read among its experts'.
_MOST_MATRICES, _SAMPLED_EXPERTS = 40_000, 4096
_OF_AN_EXPERT = re.compile(r"experts\.\d+\.")

_TEXT = " What's 12,345.6 in  Zürich's 東京 office?\n\tAnswer. "
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": _TEXT} for role in ("system", "user", "assistant"))
_TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
_PROBES: list[tuple[list[dict[str, str]], bool, dict[str, Any]]] = [
    ([_USER], True, {}),
    ([_USER], True, {"enable_thinking": True}),
    ([_USER], True, {"enable_thinking": False}),
    ([_USER], True, {"tools": [{"type": "function", "function": _TOOL}]}),
    ([_USER], True, {"documents": [{"title": "One", "text": _TEXT}]}),
    ([_SYSTEM, _USER], True, {}),
    ([_USER, _ASSISTANT], False, {}),
    ([_SYSTEM, _USER, _ASSISTANT, _USER], True, {}),
]
_ONE_DAY = "{% macro strftime_now(form) %}2000-01-02 {{ form }}{% endmacro %}"  # for templates that write the date


def fingerprint(weights: str, config: Any, folder: Path, codec: TextCodec, quantize: str | None = None) -> str:
    """Weights rounded at load are other weights. The fingerprint says how in plain sight, for messages to quote."""
    text_config, written = config.get_text_config(decoder=True), json.loads((folder / "config.json").read_bytes())
    place = next((name for name in config.sub_configs if getattr(config, name, None) is text_config), None)
    description = describe_config(text_config, (written.get(place) or {}) if place else written)
    prompts = [sorted(codec.end_tokens), codec.encode(_TEXT), [_rendered(codec, *probe) for probe in _PROBES]]
    return f"{weights}{f'.{quantize}' if quantize else ''}-{_digest(description)}-{_digest(prompts)}"


def shape_of(config: Any) -> list[Any]:
    return [getattr(config.get_text_config(decoder=True), name, None) for name in _SHAPE_FIELDS]


def weights_digest(samples: Iterable[bytes], shape: list[Any], vocabulary: dict[str, int]) -> str:
    digest = sha256(json.dumps([shape, sorted(vocabulary.items())]).encode())
    # A set without names: saving a model again may rename tensors or drop a tied copy.
    for sample in sorted(set(samples)):
        digest.update(sample)
    return digest.hexdigest()[:16]


def weight_samples(folder: Path) -> list[bytes]:
    samples = [row[:_SAMPLED_VALUES].float().numpy().tobytes() for row in _middle_rows(folder)]
    if not samples:
        raise LoadFailed(f"Cannot identify the model: {folder} has no model*.safetensors or pytorch_model*.bin")
    return samples


def _digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _rendered(codec: TextCodec, messages: list[dict[str, str]], answers: bool, variables: dict[str, Any]) -> Any:
    """What a template gives counts, and not how it is written."""
    try:
        template = _ONE_DAY + codec.tokenizer.get_chat_template(tools=variables.get("tools"))
        return codec.encode(codec.render(messages, answers, chat_template=template, **variables), False)
    except Exception:  # it has no template, or that refuses these messages
        return None


def _middle_rows(folder: Path) -> Iterator[torch.Tensor]:
    """One row of each matrix, as the checkpoint stores it."""
    shapes: dict[Path, dict[str, list[int]]] = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            found = {name: tensors.get_slice(name).get_shape() for name in tensors.offset_keys()}
        shapes[file] = {name: shape for name, shape in found.items() if len(shape) in (2, 3)}
    count = sum(map(len, shapes.values()))
    stride = count // _SAMPLED_EXPERTS if count > _MOST_MATRICES else 1
    for file, matrices in shapes.items():
        with safe_open(file, "pt") as tensors:
            for name, shape in matrices.items():
                if not (_OF_AN_EXPERT.search(name) and zlib.crc32(name.encode()) % stride):
                    yield tensors.get_slice(name)[tuple(size // 2 for size in shape[:-1])]
    for file in [] if shapes else folder.glob("pytorch_model*.bin"):
        for tensor in torch.load(file, map_location="cpu", weights_only=True).values():
            if tensor.ndim in (2, 3):
                yield tensor[tuple(size // 2 for size in tensor.shape[:-1])].clone()
