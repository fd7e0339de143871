"""`verifier.safetensors`: a verifier's parts as tensors, and all else as JSON in the metadata.

A part is a dataclass of a kind in `KINDS`, and the metadata names its kind, so a new kind needs no new version. Its
arrays are the tensors `<part>.<field>`, and its other fields are JSON. Version 1 has only `head`, with no prefix.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from ..checking.head import Checker
from ..core.errors import InvalidInput
from ..core.files import check_version
from ..data.template import upgraded_template
from .heads import Familiarity, Floats, Head, LayersHead
from .probes import Readout
from .running import RunningHead
from .seen import Seen

FORMAT, VERSION = "lasttoken verifier", 3


class Part(Protocol):
    def fault(self) -> str | None:
        """What no training leaves behind."""


KINDS: dict[str, type[Part | Checker]] = {
    "state": Head,
    "mahalanobis": Familiarity,
    "running": RunningHead,
    "readout": Readout,
    "layers": LayersHead,
    "seen": Seen,
    "checker": Checker,
}
_DTYPES: dict[type, Any] = {Seen: np.uint64, Checker: np.float64}
_SIGNALS_OF_2 = ("score", "probability", "surprise", "mean_logprob", "vote_share", "agreement", "drawn", "promise")


def pack(values: Mapping[str, Any]) -> bytes:
    """Each value is a part, or JSON."""
    about, tensors = _separated({**values, "version": VERSION})
    return save(tensors, {FORMAT: json.dumps({"sha256": _digest(about, tensors), **about})})


def checksum(values: Mapping[str, Any]) -> str:
    return _digest(*_separated(values))


def _separated(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Floats]]:
    kinds = {kind: name for name, kind in KINDS.items()}
    about: dict[str, Any] = {"parts": {}}
    tensors: dict[str, Floats] = {}
    for name, value in values.items():
        if type(value) not in kinds:
            about[name] = value
            continue
        arrays = {field: each for field, each in vars(value).items() if isinstance(each, np.ndarray)}
        tensors |= {
            f"{name}.{field}": np.ascontiguousarray(each, _DTYPES.get(type(value), np.float32))
            for field, each in arrays.items()
        }
        others = {field: each for field, each in vars(value).items() if field not in arrays}
        about["parts"][name] = {"kind": kinds[type(value)], **others}
    return about, tensors


def unpack(path: Path) -> dict[str, Any]:
    """What `pack` was given. Damage raises `ValueError`, or whatever it leads the libraries to."""
    with safe_open(path, "numpy") as file:
        about = json.loads(file.metadata()[FORMAT])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    check_version(path, version := about.pop("version"), VERSION)
    if version == 1:
        if not tensors["weight"].any():  # it has no checksum to show this
            raise ValueError("its weights are all zeros")
        about["parts"], tensors = {"head": {"kind": "state"}}, {f"head.{name}": each for name, each in tensors.items()}
    elif about.pop("sha256") != _digest(about | ({"version": version} if version > 2 else {}), tensors):
        raise ValueError("its checksum differs")
    for name, others in about.pop("parts").items():
        if (kind := others.pop("kind")) not in KINDS:
            raise InvalidInput(f"{path} has a {name} of the kind {kind}, which is new to this lasttoken: upgrade it")
        arrays = {key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")}
        about[name] = KINDS[kind](**arrays, **others)
        if fault := hasattr(about[name], "fault") and about[name].fault():
            raise ValueError(f"in its {name}, {fault}")
    return _from_version_2(about) if version <= 2 else about


def _from_version_2(about: dict[str, Any]) -> dict[str, Any]:
    """Its weights had no names, and its recipe did not say which parts every row had."""
    if policy := about.get("policy"):
        policy["by_words"] = True
        for line in filter(None, (policy.get("right"), policy.get("rescue"))):
            line["weights"] = dict(zip(_SIGNALS_OF_2, line["weights"], strict=True))
    if recipe := about.get("recipe"):
        parts = recipe.get("from_rows", [])
        recipe["prompt_template"] = upgraded_template(recipe.get("prompt_template"), parts)
        recipe["optional"] = [part for part in parts if part == "messages"]
    return about


def _digest(about: Mapping[str, Any], tensors: Mapping[str, Floats]) -> str:
    digest = hashlib.sha256(json.dumps(json.loads(json.dumps(about)), sort_keys=True).encode())  # keys as they are read
    for name in sorted(tensors):
        digest.update(f"{name} {tensors[name].shape}".encode() + tensors[name].tobytes())
    return digest.hexdigest()
