"""A lean runner that has passed the parity check, built again with no transformers model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from torch import Tensor

from ...core.errors import one_line
from ...core.system import resume_collections
from ...model.notes import Notes
from ...model.spec import AttentionSpec, ModelSpec, RecurrentSpec
from ..protocol import EngineFacts, Prompt, Request, RowEnd, Wanted
from .loop import Loop
from .runners.base import Choice
from .scheduling.memory import Memory
from .scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)
_NOTE = "lean"
_TOKENS, _BLOCKS, _SLOTS = 18, 4, 2  # more than one block


@dataclass(frozen=True)
class Stored:
    """A model whose weights are its checkpoint's own."""

    tensors: Callable[[], dict[str, Tensor]]
    notes: Notes


def remember(choice: Choice, notes: Notes) -> None:
    runner: Any = choice.runner
    notes.write(_NOTE, (runner.outline, choice.spec, choice.facts, _signature(choice)))


def recall(stored: Stored) -> Choice | None:
    """It must give, bit for bit, what the runner that was checked gave."""
    if not stored.notes.has(_NOTE):
        return None
    try:
        from .runners.lean import LeanRunner
        from .runners.lean_outline import Outline, Rotary
        from .runners.lean_weights import from_checkpoint

        if not (
            note := stored.notes.read(_NOTE, [Outline, Rotary, ModelSpec, AttentionSpec, RecurrentSpec, EngineFacts])
        ):
            return None
        outline, spec, facts, signature = note
        runner = LeanRunner(outline, from_checkpoint(outline, stored.tensors()) or {})
        choice = Choice(runner, spec, facts, spec.token_bytes, spec.state_bytes)
        resume_collections()  # the kernels may have to be compiled
        if _signature(choice) == signature:
            return choice
        cause = "it gives other numbers than when it was last checked"
    except Exception as error:
        cause = one_line(error)
    logger.info("Checking the model again: %s", cause)
    return None


def _signature(choice: Choice) -> str:
    """Of a short text's last state and its logprobs, which every matrix has a part in."""
    from .kernels.cpu.matrix_unit import MODE  # which Linux grants to each process anew

    slots = _SLOTS if choice.state_bytes else 0
    choice.runner.allocate(choice.spec, _BLOCKS, slots)
    loop = Loop(Scheduler(_TOKENS, 1, Memory(_BLOCKS, slots, paged=True)), choice.runner)
    wanted = Wanted((choice.facts.depth,), final=True, logprobs_from=_TOKENS - 1)
    request = Request((Prompt(tuple(range(_TOKENS)), wanted=wanted),))
    loop.add(request)
    events = []
    while loop.groups:
        events += loop.step().get(request, [])
    end = events[-1]
    assert isinstance(end, RowEnd), end
    return (
        MODE
        + sha256(end.states[_TOKENS - 1][choice.facts.depth].tobytes() + repr(end.prompt_logprobs).encode()).hexdigest()
    )
