"""The interface between the loop and a model."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ....model.spec import ModelSpec
from ...protocol import EngineFacts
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


@dataclass
class Choice:
    """A runner that has passed its check. Its facts have the model's own context, and no size of a step yet."""

    runner: Runner
    spec: ModelSpec
    facts: EngineFacts
    # By device: what the runner holds for each token, and for each sequence.
    token_bytes: Counter[str]
    state_bytes: Counter[str]
    has_experts: bool = False
    from_checkpoint: bool = False  # it was built from the checkpoint's files, with no transformers model


class Unsupported(Exception):
    """This runner cannot compute this model exactly."""
