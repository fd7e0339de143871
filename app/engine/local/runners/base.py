"""The interface between the loop and a model."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ....model.spec import ModelSpec
from ..sequence import Sequence
from ..step import Step


@dataclass
class StepOutput:
    """Rows follow the step's chunks, and each chunk's positions, in order. Valid until the next step."""

    states: dict[int, Tensor]  # for each of `step.layers`: [state positions, width]
    logits: Iterable[Tensor]  # [logit positions, vocabulary], in one slice or several


class Runner(Protocol):
    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        """Starts afresh, with empty stores of these sizes."""

    def run(self, step: Step) -> StepOutput: ...

    def retain(self, running: Container[Sequence]) -> None:
        """Frees whatever it holds of its own for other sequences."""


class Unsupported(Exception):
    """This runner cannot compute this model exactly."""
