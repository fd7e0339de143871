"""A trained verifier, and the folder that a server finds them in. Needs only numpy and safetensors."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..errors import InvalidInput, NotFound
from ..schemas import Position
from ..storage.files import check_version

FORMAT, VERSION = "lasttoken verifier", 1
WEIGHTS = "verifier.safetensors"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

Floats = NDArray[np.float32]


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name!a:.80} is no verifier name: use 1 to 64 letters, digits, '.', '_' or '-', from a letter or digit on"
        )
    return name


@dataclass(frozen=True, eq=False)
class Head:
    """Standardises a raw state, then adds a linear term to a ReLU layer's. A linear head has no hidden units."""

    mean: Floats  # [width]
    scale: Floats  # [width]
    weight: Floats  # [width]
    hidden_weight: Floats  # [width, units]
    hidden_bias: Floats  # [units]
    output_weight: Floats  # [units]
    bias: Floats  # [1]

    def logits(self, states: ArrayLike) -> Floats:
        standard = (np.asarray(states, np.float32) - self.mean) / self.scale
        hidden = np.maximum(standard @ self.hidden_weight + self.hidden_bias, 0)
        return standard @ self.weight + hidden @ self.output_weight + self.bias


@dataclass(frozen=True, eq=False)
class Verifier:
    head: Head
    layer: int  # as transformers' hidden_states, never negative
    position: Position
    final_norm: bool
    dtype: str
    fingerprint: str
    model: str  # for messages only

    def score(self, states: ArrayLike) -> NDArray[np.float64]:
        """`[rows, width]` raw states of this verifier's layer and position, to calibrated probabilities."""
        return np.exp(-np.logaddexp(0, -self.head.logits(states).astype(np.float64)))

    def to_bytes(self) -> bytes:
        """One file holds all of it, so that one rename replaces it."""
        about = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "head"}
        tensors = {name: np.ascontiguousarray(value, np.float32) for name, value in vars(self.head).items()}
        return save(tensors, {FORMAT: json.dumps({"version": VERSION, **about})})

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) / WEIGHTS
        try:
            with safe_open(path, "numpy") as file:
                about = json.loads(file.metadata()[FORMAT])
                check_version(path, about.pop("version"), VERSION)
                return cls(Head(**{field.name: file.get_tensor(field.name) for field in fields(Head)}), **about)
        except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InvalidInput(f"{path} is not a {FORMAT}: {error}") from None


class Verifiers:
    """`<folder>/<name>/`, read again whenever its file was replaced. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: dict[str, tuple[tuple[int, int], Verifier]] = {}

    def names(self) -> list[str]:
        return sorted(
            path.parent.name for path in self.folder.glob(f"*/{WEIGHTS}") if _NAME.fullmatch(path.parent.name)
        )

    def get(self, name: str) -> Verifier:
        try:
            status = (self.folder / check_name(name) / WEIGHTS).stat()
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"No verifier is named {name}; there are: {', '.join(self.names()) or 'none'}") from None
        stamp = (status.st_ino, status.st_mtime_ns)
        loaded = self._loaded.get(name)
        if loaded is None or loaded[0] != stamp:
            loaded = self._loaded[name] = (stamp, Verifier.load(self.folder / name))
        return loaded[1]
