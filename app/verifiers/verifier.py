"""A trained verifier, and the folder that a server finds them in. Needs only numpy and safetensors."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from safetensors import SafetensorError

from ..errors import InvalidInput, NotFound, one_line
from ..schemas import Position
from ..storage.states import StateStore
from .file import FORMAT, pack, unpack
from .guarantee import Guarantee
from .heads import Familiarity, Floats, Head, sigmoid
from .policy import Policy
from .recipe import Recipe, Subject

FOLDER, WEIGHTS = "verifiers", "verifier.safetensors"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MODELS: dict[str, type[BaseModel]] = {"recipe": Recipe, "policy": Policy, "guarantee": Guarantee}
_DESCRIBED = ("model", "fingerprint", "dtype", "layer", "position", "final_norm", "trained_on", "quality")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name!a:.80} is no verifier name: use 1 to 64 letters, digits, '.', '_' or '-', from a letter or digit on"
        )
    return name


@dataclass(frozen=True, eq=False)
class Verifier:
    """A file of version 1 has none of the optional parts."""

    head: Head
    layer: int  # as transformers' hidden_states, never negative
    position: Position
    final_norm: bool
    dtype: str
    fingerprint: str
    model: str  # for messages only
    recipe: Recipe | None = None
    trained_on: Subject | None = None
    familiarity: Familiarity | None = None
    policy: Policy | None = None  # only with a recipe, and where it was trained on answers to questions
    promise: Head | None = None  # reads the last layer at the prompt's end: will any sample be right?
    guarantee: Guarantee | None = None
    quality: dict[str, Any] | None = None  # as measured on the test split

    def score(self, states: ArrayLike | StateStore) -> NDArray[np.float64]:
        """Calibrated probabilities: for a store's rows, or for `[rows, width]` states of this layer and position."""
        return sigmoid(self.head.logits(self._own(states)))

    def unfamiliar(self, states: ArrayLike | StateStore) -> NDArray[np.bool_] | None:
        """Which states are unlike those it was trained on."""
        if self.familiarity is None:
            return None
        return self.familiarity.distances(self.head.standardised(self._own(states))) > self.familiarity.limit

    def describe(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _DESCRIBED},
            "recipe": self.recipe and self.recipe.model_dump(mode="json"),
            "samples": self.policy and self.policy.n,
            "accuracies": self.guarantee.offers() if self.guarantee else [],
        }

    def to_bytes(self) -> bytes:
        """One file holds all of it, so that one rename replaces it."""
        present = {name: value for name, value in vars(self).items() if value is not None}
        return pack(present | {name: present[name].model_dump(mode="json") for name in _MODELS if name in present})

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) / WEIGHTS
        try:
            values = unpack(path)
            if unknown := values.keys() - {field.name for field in fields(cls)}:
                raise InvalidInput(f"{path} has {min(unknown)}, which is new to this lasttoken: upgrade it")
            values |= {name: kind.model_validate(values[name]) for name, kind in _MODELS.items() if name in values}
            return cls(**values)
        except InvalidInput:
            raise
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise InvalidInput(f"{path} is not a {FORMAT}, or is damaged: {one_line(error)}") from None

    def _own(self, states: ArrayLike | StateStore) -> Floats:
        """A store's array knows its file, so `store.hidden` stands for its store and is not taken for this layer."""
        file = Path(getattr(states, "filename", None) or "")
        if isinstance(states, np.memmap) and file.match("layer_*.f??") and file.stem != f"layer_{self.layer}":
            store = StateStore(file.parent)
            if (states.shape, states.strides) != (store.hidden.shape, store.hidden.strides):
                raise InvalidInput(f"These rows are of {file.name}, and the verifier reads store.layer({self.layer})")
            states = store
        if isinstance(states, StateStore):
            own = {name: getattr(self, name) for name in ("model", "fingerprint", "position", "final_norm")}
            if difference := states.origin.model_copy(update=own).differs_from(states.origin):
                raise InvalidInput(f"The verifier cannot score {states.path}: they have {difference}")
            states = states.layer(self.layer)
        array = np.asarray(states, np.float32)
        if array.shape[-1:] != self.head.mean.shape:
            raise InvalidInput(f"The verifier reads states of width {self.head.mean.size}, and got {array.shape}")
        return array


class Verifiers:
    """`<folder>/<name>/`, read again whenever its file was replaced. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: dict[str, tuple[tuple[int, ...], Verifier]] = {}

    def names(self) -> list[str]:
        return sorted(
            path.parent.name for path in self.folder.glob(f"*/{WEIGHTS}") if _NAME.fullmatch(path.parent.name)
        )

    def get(self, name: str) -> Verifier:
        try:
            status = (self.folder / check_name(name) / WEIGHTS).stat()
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"No verifier is named {name}; there are: {', '.join(self.names()) or 'none'}") from None
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        loaded = self._loaded.get(name)
        if loaded is None or loaded[0] != stamp:
            loaded = self._loaded[name] = (stamp, Verifier.load(self.folder / name))
        return loaded[1]
