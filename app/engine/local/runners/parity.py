"""Before a runner serves, it must reproduce the stock model's unpadded forward."""

import random

import torch
from torch import Tensor

from ...protocol import BEFORE_NORM, Prompt, Wanted
from ...sampling import Sampling
from ..scheduling.scheduler import Scheduler
from ..sequence import Sequence
from .base import Runner, Unsupported
from .forward import Forward

# (prompt, fed one by one). Two share a length, for runners that cannot pad; two share a block, for prefix reuse.
_SHAPES = ((21, 3), (21, 1), (13, 2))
_SHARED_TOKENS = 17
_LOGITS = -2
_FLOORS = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_MARGIN = 4

PROBE_BLOCKS = 16
PROBE_STEP_TOKENS = 32


class Parity:
    """Errors are relative to each vector's length. The tolerance follows stock's own batched-against-solo error."""

    def __init__(self, forward: Forward, vocabulary: int) -> None:
        draw = random.Random(0)
        self._texts = [draw.choices(range(vocabulary), k=sum(shape)) for shape in _SHAPES]
        self._texts[1][:_SHARED_TOKENS] = self._texts[0][:_SHARED_TOKENS]
        self._layers = sorted({0, forward.depth // 2, forward.depth} | ({BEFORE_NORM} if forward.final_norm else set()))
        self._expected = [self._stock(forward, [text])[0] for text in self._texts]
        # Padding on the right cannot reach a causal model's earlier tokens: what differs is rounding alone.
        longest = max(map(len, self._texts))
        batched = self._stock(forward, [text + [0] * (longest - len(text)) for text in self._texts])
        self.tolerance = max(_FLOORS[forward.model.dtype], _MARGIN * self._error(batched))

    def check(self, scheduler: Scheduler, runner: Runner) -> float:
        """Feeds the texts through prefill and decode as the engine would. Returns the error, if it is tolerable."""
        rows: dict[Sequence, dict[int, list[Tensor]]] = {}
        texts = {}
        for text, (prompt, _) in zip(self._texts, _SHAPES, strict=True):
            wanted = Wanted(tuple(self._layers), frozenset(range(prompt - 1, len(text))))
            sequence = Sequence(Prompt(tuple(text[:prompt]), Sampling(len(text)), wanted))
            rows[sequence], texts[sequence] = {key: [] for key in (*self._layers, _LOGITS)}, text
        group = scheduler.add(rows)
        while group.running or group.waiting:
            step = scheduler.schedule()
            output = runner.run(step)
            for row, sequence in enumerate(chunk.sequence for chunk in step.chunks if chunk.state_positions):
                for key, tensor in {**output.states, _LOGITS: output.logits}.items():
                    rows[sequence][key].append(tensor[row].float().cpu().clone())
            for chunk in step.chunks:
                sequence, sequence.num_computed_tokens = chunk.sequence, chunk.end
                if chunk.end == len(texts[sequence]):
                    scheduler.finish(sequence, group)
                elif chunk.end == sequence.num_tokens:
                    sequence.append(texts[sequence][chunk.end])
        error = self._error([{key: torch.stack(found) for key, found in by_key.items()} for by_key in rows.values()])
        if not error <= self.tolerance:
            raise Unsupported(f"it failed the parity check, with an error of {error:.1e} over {self.tolerance:.1e}")
        return error

    def _stock(self, forward: Forward, texts: list[list[int]]) -> list[dict[int, Tensor]]:
        """Each row's outputs from its last prompt token on."""
        ids = torch.tensor(texts, device=forward.device)
        states, logits, _ = forward(self._layers, torch.arange(ids.shape[1]), input_ids=ids, use_cache=False)
        outputs = []
        for row, text in enumerate(texts):
            prompt, fed = next(s for t, s in zip(self._texts, _SHAPES, strict=True) if t == text[: len(t)])
            tensors = {**states, _LOGITS: logits}
            outputs.append({key: t[row, prompt - 1 : prompt + fed].float().cpu() for key, t in tensors.items()})
        return outputs

    def _error(self, outputs: list[dict[int, Tensor]]) -> float:
        errors = [
            ((found[key] - tensor).norm(dim=-1) / tensor.norm(dim=-1).clamp(min=1e-12)).mean()
            for found, expected in zip(outputs, self._expected, strict=True)
            for key, tensor in expected.items()
        ]
        return torch.stack(errors).max().item()
