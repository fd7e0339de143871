"""Any causal model, with its own cache and left padding."""

import torch

from ..step import Step
from .base import StepOutput
from .forward import Forward

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class StockRunner:
    def __init__(self, forward: Forward, rope_switch: int | None = None) -> None:
        """Past `rope_switch` tokens the model rotates every position differently, and cached keys are wrong."""
        self._forward = forward
        self._rope_switch = rope_switch
        self._cache_name = next((name for name in _CACHE_NAMES if name in forward.accepts), None)

    def run(self, step: Step) -> StepOutput:
        chunks, memory, device = step.chunks, step.memory, self._forward.device
        sequences = [chunk.sequence for chunk in chunks]
        longest = max(chunk.end for chunk in chunks)
        cache = None if longest - 1 == self._rope_switch else memory.get("cache")
        if cache is None:
            fed = total = longest
        else:
            fed, total = 1, memory["total"] + 1
            if len(sequences) < len(memory["rows"]):
                cache.reorder_cache(torch.tensor([memory["rows"][sequence] for sequence in sequences]))

        # Lengths are tracked, never read off the ids: the pad token is often a real one.
        positions = torch.arange(-total, 0) + torch.tensor([[chunk.end] for chunk in chunks])
        tokens = [[0] * (fed - c.end) + c.sequence.tokens(max(0, c.end - fed), c.end) for c in chunks]
        inputs = {
            "input_ids": torch.tensor(tokens, device=device),
            "attention_mask": (positions >= 0).long().to(device),
        }
        if "position_ids" in self._forward.accepts:
            inputs["position_ids"] = positions[:, -fed:].clamp(min=0).to(device)

        # Rows are aligned on the right, so a position is counted back from its chunk's end.
        state_at = [(row, p - chunk.end) for row, chunk in enumerate(chunks) for p in chunk.state_positions]
        logit_at = [(row, p - chunk.end) for row, chunk in enumerate(chunks) for p in chunk.logit_positions]
        logits_from = fed + min((column for _, column in logit_at), default=0)
        caching = self._cache_name is not None and not all(sequence.finish_reason for sequence in sequences)
        states, logits, output = self._forward(
            step.layers,
            torch.arange(logits_from, fed),
            use_cache=caching or cache is not None,
            **inputs,
            **({self._cache_name: cache} if self._cache_name else {}),
        )
        memory.update(cache=output.get(self._cache_name), total=total, rows={s: row for row, s in enumerate(sequences)})
        return StepOutput({n: _pick(state, state_at) for n, state in states.items()}, _pick(logits, logit_at))


def _pick(tensor: torch.Tensor, places: list[tuple[int, int]]) -> torch.Tensor:
    rows, columns = torch.tensor(places, dtype=torch.long).view(-1, 2).T
    return tensor[rows, columns]
