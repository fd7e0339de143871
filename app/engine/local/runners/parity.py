"""Before a runner serves, it must reproduce the stock model's unpadded forward, across every boundary of the model."""

import random
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ....model.spec import REDUCED_TOKENS, ModelSpec, reduced
from ...protocol import BEFORE_NORM, Failure, Prompt, Request, RowEnd, Span, Wanted
from ...sampling import Sampling
from ..loop import Loop, StepFault
from ..scheduling.memory import Memory
from ..scheduling.scheduler import Scheduler
from ..sequence import Sequence
from ..step import Step
from .base import Runner, StepOutput, Unsupported
from .forward import Forward
from .observation import observe

# (prompt, fed one by one, answers, the step at which it arrives). The first two share a length, for runners that cannot
# pad, and a block, for prefix reuse. The third crosses each boundary as it decodes, and joins the others late.
_SHAPES = ((21, 4, 2, 0), (21, 2, 1, 0), (REDUCED_TOKENS - 1, 4, 1, 1), (15, 1, 1, 1))
_SHARED_TOKENS, _DISTINCT_TOKENS = 17, 16
_LOGITS = -2
_FLOORS = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_INT8_FLOOR = 0.15  # the stock model keeps its weights as they were
_MARGIN = 4
_NOISIEST = 10  # times the floor, past which it is not rounding
_STEP_TOKENS, _ROWS, _BLOCKS, _SLOTS = 40, 8, 24, 10

Outputs = dict[int, Tensor]  # by layer: from a text's last prompt token on


class Parity:
    """Errors are relative to each vector's length. The tolerance follows stock's own batched-against-solo error."""

    def __init__(self, forward: Forward, int8: bool = False) -> None:
        # Tokens recur, as in real text, so that a choice among equal keys shows.
        draw = random.Random(0)
        vocabulary = draw.choices(range(forward.config.vocab_size), k=_DISTINCT_TOKENS)
        self._texts = [draw.choices(vocabulary, k=prompt + fed) for prompt, fed, *_ in _SHAPES]
        self._texts[1][:_SHARED_TOKENS] = self._texts[0][:_SHARED_TOKENS]
        self._layers = sorted({forward.layers[0], forward.layers[len(forward.layers) // 2], forward.depth})
        self._layers += [BEFORE_NORM] if forward.final_norm else []
        with reduced(forward.model):
            self._spec = observe(forward)
            self._expected = [self._alone(forward, index) for index in range(len(_SHAPES))]
            # Other tokens behind a text, and another text beside it, change a causal model's rounding alone.
            longer = [text + text[:_SHARED_TOKENS] for text in (self._texts[0], self._texts[0][::-1])]
            batched = self._stock(forward, longer, _SHAPES[0][0] - 1)
        noise = _error({key: batched[key][: len(alone)] for key, alone in self._expected[0].items()}, self._expected[0])
        floor = _FLOORS[forward.model.dtype]
        if not noise <= _NOISIEST * floor:
            raise Unsupported(f"it is not causal: a token's state moves by {noise:.1e} with the tokens after it")
        self.tolerance = max(_INT8_FLOOR if int8 else floor, _MARGIN * noise)

    def check(self, forward: Forward, runner: Runner, paged: bool) -> float:
        """Sends the texts through the engine's own loop. Returns the error, if it is tolerable."""
        slots = _SLOTS if self._spec.state_bytes else 0
        forced = _Forced(runner, self._texts)
        loop = Loop(Scheduler(_STEP_TOKENS, _ROWS, Memory(_BLOCKS, slots, paged)), forced)
        with reduced(forward.model):
            forced.allocate(self._spec, _BLOCKS, slots)  # a graph keeps the boundaries that it was recorded with
            ends = self._run(loop)
        errors = []
        for (index, row), end in ends.items():
            states = [end.states[position] for position in sorted(end.states)]
            found = {layer: torch.from_numpy(np.stack([each[layer] for each in states])) for layer in self._layers}
            errors.append(_error(found | {_LOGITS: forced.logits(index, row)}, self._expected[index]))
        if not (error := float(np.max(errors))) <= self.tolerance:
            raise Unsupported(f"it failed the parity check, with an error of {error:.1e} over {self.tolerance:.1e}")
        return error

    def _run(self, loop: Loop) -> dict[tuple[int, int], RowEnd]:
        requests: dict[Request, int] = {}
        ends: dict[tuple[int, int], RowEnd] = {}
        while loop.groups or len(requests) < len(_SHAPES):
            for index, (prompt, fed, n, arrival) in enumerate(_SHAPES):
                if arrival == loop.stats.steps:
                    wanted = Wanted(tuple(self._layers), span=Span(prompt - 1, every=1))
                    request = Request(
                        (Prompt(tuple(self._texts[index][:prompt]), Sampling(max_new_tokens=fed), wanted),), n
                    )
                    requests[request] = index
                    loop.add(request)
            try:
                news = loop.step()
            except StepFault as fault:
                raise fault.cause from None
            for request, events in news.items():
                if isinstance(events[-1], Failure):
                    raise events[-1].error
                ends |= {(requests[request], end.row): end for end in events if isinstance(end, RowEnd)}
        return ends

    def _alone(self, forward: Forward, index: int) -> Outputs:
        text, first, switch = self._texts[index], _SHAPES[index][0] - 1, self._spec.rope_switch or 0
        if not first < switch < len(text):
            return self._stock(forward, [text], first)
        before, after = self._stock(forward, [text[:switch]], first), self._stock(forward, [text], switch)
        return {key: torch.cat([before[key], after[key]]) for key in before}

    def _stock(self, forward: Forward, texts: list[list[int]], first: int) -> Outputs:
        ids = torch.tensor(texts, device=forward.device)
        result = forward(self._layers, None, input_ids=ids, use_cache=False)
        tensors = {**result.states, _LOGITS: result.output.logits}
        return {key: tensor[0, first:].float().cpu() for key, tensor in tensors.items()}


def _error(found: Outputs, expected: Outputs) -> float:
    """The last token of a text has no logits."""
    errors = [
        (tensor - expected[key][: len(tensor)]).nan_to_num(torch.inf).norm(dim=-1)
        / expected[key][: len(tensor)].norm(dim=-1).clamp(min=1e-12)
        for key, tensor in found.items()
    ]
    return torch.stack([error.mean() for error in errors]).max().item()


class _Forced:
    """Notes a runner's logits, and hands on others that choose each text's next token."""

    def __init__(self, runner: Runner, texts: list[list[int]]) -> None:
        self._runner = runner
        self._texts = texts
        self._noted: dict[tuple[int, int, int], Tensor] = {}

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        self._runner.allocate(spec, blocks, slots)

    def retain(self, running: Container[Sequence]) -> None:
        self._runner.retain(running)

    def run(self, step: Step) -> StepOutput:
        output = self._runner.run(step)
        logits, following = torch.cat(list(output.logits)).float().cpu(), []
        for (sequence, position), row in zip(step.logit_places(), logits, strict=True):
            index = next(i for i, text in enumerate(self._texts) if text[: len(sequence.prompt)] == [*sequence.prompt])
            for sharer in range(sequence.row, sequence.row + 1 + sequence.forks):
                self._noted[index, sharer, position] = row
            following.append(self._texts[index][position + 1])
        return StepOutput(output.states, [one_hot(torch.tensor(following, dtype=torch.long), logits.shape[1])])

    def logits(self, index: int, row: int) -> Tensor:
        return torch.stack([logits for key, logits in sorted(self._noted.items()) if key[:2] == (index, row)])
