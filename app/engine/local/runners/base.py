"""The interface between the engine and a model."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..step import Step


@dataclass
class StepOutput:
    """Rows follow the step's chunks, and each chunk's positions, in order. Valid until the next step."""

    states: dict[int, Tensor]  # for each of `step.layers`: [state positions, width]
    logits: Tensor  # [logit positions, vocabulary]


class Runner(Protocol):
    def run(self, step: Step) -> StepOutput: ...


class PagedRunner(Runner, Protocol):
    """A runner whose keys and values live in the scheduler's blocks."""

    @property
    def block_bytes(self) -> dict[str, int]:
        """What one block takes on each device. Known after the first step."""

    def resize(self, blocks: int) -> None:
        """Replace the KV store with an empty one of this size."""


class Unsupported(Exception):
    """This runner cannot compute this model exactly."""
