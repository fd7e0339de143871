"""A trained inverter: one file that holds the network, the tokenizer, and which model's states it reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from tokenizers import Tokenizer
from torch import Tensor

from ..core.errors import InvalidInput, NotFound
from ..core.files import atomic_write, check_version
from .books import Embedder
from .network import NO_TOKEN, Network, Shape

FORMAT, VERSION = "lasttoken inverter", 1
WEIGHTS = "inverter.safetensors"

_MARGIN = 1.5


def measure(network: Network, states: Tensor) -> Tensor:
    """[rows, 2]: each state's norm, and its whitened distance from the mean of the training states."""
    return torch.stack([states.norm(dim=1), network.whiten(states).norm(dim=1)], dim=1)


@dataclass(frozen=True, eq=False)
class Inverter:
    network: Network
    tokenizer: Tokenizer
    origin: Embedder
    steps: int
    usual: list[list[float]]  # the lowest and the highest that `measure` gave on validation

    def invert(self, states: ArrayLike) -> list[str]:
        """For each `[rows, width]` state, a guess at the last tokens of its text."""
        return self.texts(self.network.decode(self._checked(states), self.steps))

    def texts(self, tokens: Tensor) -> list[str]:
        rows = [[token for token in reversed(row) if token != NO_TOKEN] for row in tokens.tolist()]
        return self.tokenizer.decode_batch(rows, skip_special_tokens=False)

    def is_unusual(self, states: ArrayLike) -> Tensor:
        """True for a state unlike any in training, as one of another model or layer, or a normalised one, is."""
        measured, (lowest, highest) = measure(self.network, self._checked(states)), torch.tensor(self.usual)
        return ((measured < lowest / _MARGIN) | (measured > highest * _MARGIN)).any(dim=1)

    def _checked(self, states: ArrayLike) -> Tensor:
        rows, width = torch.tensor(np.atleast_2d(states), dtype=torch.float32), self.network.shape.state_width
        if rows.shape[1:] != (width,):
            raise InvalidInput(
                f"The vectors have shape {list(rows.shape)}, and this inverter reads rows of {width} numbers, "
                f"from {self.origin.model or 'an unnamed model'}"
            )
        if len(bad := (~rows.isfinite().all(dim=1)).nonzero()):
            raise InvalidInput(f"Vector {int(bad[0]) + 1} is not finite")
        return rows

    def save(self, folder: Path) -> None:
        about = {
            "version": VERSION,
            "shape": vars(self.network.shape),
            "origin": self.origin.without_tokenizer(),
            "steps": self.steps,
            "usual": self.usual,
            "tokenizer": self.tokenizer.to_str(),
        }
        with atomic_write(folder / WEIGHTS) as file:
            file.write(save(self.network.state_dict(), {FORMAT: json.dumps(about)}))

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) if Path(folder).is_file() else Path(folder) / WEIGHTS
        if not path.is_file():
            raise NotFound(f"No inverter here: {path} does not exist")
        try:
            with safe_open(path, "pt") as file:
                about = json.loads(file.metadata()[FORMAT])
            check_version(path, about["version"], VERSION)
            network = Network(Shape(**about["shape"]))
            network.load_state_dict(load_file(path))
            tokenizer = Tokenizer.from_buffer(about["tokenizer"].encode())
            return cls(network.eval(), tokenizer, Embedder(**about["origin"]), about["steps"], about["usual"])
        except InvalidInput:
            raise
        except (OSError, SafetensorError, KeyError, TypeError, RuntimeError, ValueError) as error:
            raise InvalidInput(f"{path} is not a {FORMAT}: {error}") from None
