"""Any causal model, with its own cache and left padding."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ....model.spec import ModelSpec
from ..sequence import Sequence
from ..step import Chunk, Step
from . import caches
from .base import StepOutput
from .forward import Forward

_SPREAD, _SHORT = 2, 128  # rows are padded to at most twice their length, or to this many tokens while decoding


class Way(Enum):
    """Each gives up something that not every model survives. The last is the stock forward itself."""

    PADDED = "padded batches"
    ONE_LENGTH = "batches of one length"
    ONE_ROW = "one row at a time"
    UNCACHED = "each row from its start at every step"


@dataclass(eq=False)
class _Cohort:
    """Chunks that share a forward, aligned on the right, and the cache that goes with them."""

    chunks: list[Chunk]
    cache: Any = None
    cached: int = 0  # tokens in each row of the cache, padding included

    @property
    def longest(self) -> int:
        return max(chunk.end for chunk in self.chunks)


class StockRunner:
    def __init__(self, forward: Forward, way: Way, own_caches: caches.Caches | None) -> None:
        self._forward = forward
        self._way = way
        self._caches = own_caches

    def allocate(self, spec: ModelSpec, blocks: int, slots: int) -> None:
        self._rope_switch = spec.rope_switch
        self._cohorts: list[_Cohort] = []

    def retain(self, running: Container[Sequence]) -> None:
        self._cohorts = [cohort for cohort in self._cohorts if any(c.sequence in running for c in cohort.chunks)]

    def run(self, step: Step) -> StepOutput:
        """Reorders the step's chunks, batch by batch."""
        starting = {chunk.sequence: chunk for chunk in step.chunks}
        going_on = self._merged(self._take_cohorts(starting), _SHORT)
        cohorts = going_on + self._merged([_Cohort([chunk]) for chunk in starting.values()], 0)
        step.chunks[:] = [chunk for cohort in cohorts for chunk in cohort.chunks]
        states, logits = zip(*(self._run_cohort(cohort, step.layers) for cohort in cohorts), strict=True)
        by_layer = {layer: torch.cat([each[layer] for each in states]) for layer in states[0]}
        return StepOutput(by_layer, chain.from_iterable(logits))

    def _take_cohorts(self, starting: dict[Sequence, Chunk]) -> list[_Cohort]:
        """Moves the chunks that go on from a cache out of `starting`. Whatever has none is computed from its start."""
        taken = []
        for cohort in [cohort for cohort in self._cohorts if any(c.sequence in starting for c in cohort.chunks)]:
            self._cohorts.remove(cohort)
            kept = {
                row: starting.pop(chunk.sequence)
                for row, last in enumerate(cohort.chunks)
                # Past the switch, every cached key is rotated the wrong way.
                if (chunk := starting.get(last.sequence))
                and last.end == chunk.start == chunk.end - 1 != self._rope_switch
            }
            if kept:
                if len(kept) < len(cohort.chunks):
                    cohort.cache.reorder_cache(torch.tensor(list(kept)))
                taken.append(_Cohort(list(kept.values()), cohort.cache, cohort.cached))
        return taken

    def _merged(self, cohorts: list[_Cohort], short: int) -> list[_Cohort]:
        """Puts together those of like length, so that callers who arrive apart still share forwards."""
        # Bulk rows sit steps out, and the longest row sets the rotation for all.
        alike: dict[tuple[bool, bool], list[list[_Cohort]]] = defaultdict(list)
        for cohort in sorted(cohorts, key=lambda cohort: -cohort.longest):
            batches = alike[cohort.chunks[0].bulk, cohort.longest > (self._rope_switch or 0)]
            most = max(_SPREAD * cohort.longest, short) if self._way is Way.PADDED else cohort.longest
            joins = self._way in (Way.PADDED, Way.ONE_LENGTH) and (not cohort.cached or caches.can_join(cohort.cache))
            if joins and batches and batches[-1][0].longest <= most:
                batches[-1].append(cohort)
            else:
                batches.append([cohort])
        return [_joined(batch) for batches in alike.values() for batch in batches]

    def _run_cohort(self, cohort: _Cohort, layers: list[int]) -> tuple[dict[int, Tensor], Iterator[Tensor]]:
        chunks, device = cohort.chunks, self._forward.device
        fed = 1 if cohort.cached else cohort.longest
        # Lengths are tracked, never read off the ids: the pad token is often a real one.
        positions = torch.arange(-cohort.cached - fed, 0) + torch.tensor([[chunk.end] for chunk in chunks])
        tokens = [[0] * (fed - c.end) + c.sequence.tokens(max(0, c.end - fed), c.end) for c in chunks]
        inputs: dict[str, Any] = {"input_ids": torch.tensor(tokens, device=device), "use_cache": False}
        if self._way is Way.PADDED:
            # Where the cache holds no keys, there is nothing of the past to mask.
            if not cohort.cached or (self._caches and self._caches.token_bytes):
                inputs["attention_mask"] = (positions >= 0).long().to(device)
            if "position_ids" in self._forward.accepts:
                inputs["position_ids"] = positions[:, -fed:].clamp(min=0).to(device)
        caching = self._caches if cohort.cached or not all(c.sequence.finish_reason for c in chunks) else None
        if caching:
            inputs |= {"use_cache": True, caching.name: cohort.cache if cohort.cached else caching.new()}

        result = self._forward(layers, _places(chunks, [chunk.logit_positions for chunk in chunks], fed), **inputs)
        if caching:
            self._cohorts.append(_Cohort(chunks, result.output[caching.name], cohort.cached + fed))
        places = _places(chunks, [chunk.state_positions for chunk in chunks], fed)
        return {layer: state.flatten(0, 1)[places] for layer, state in result.states.items()}, result.logits


def _joined(cohorts: list[_Cohort]) -> _Cohort:
    """Also drops the padding that a longer row has left behind."""
    joined = replace(cohorts[0], chunks=[chunk for cohort in cohorts for chunk in cohort.chunks])
    if joined.cached and caches.can_join(joined.cache) and (len(cohorts) > 1 or joined.longest <= joined.cached):
        joined.cached = joined.longest - 1
        caches.join([cohort.cache for cohort in cohorts], joined.cached)
    return joined


def _places(chunks: list[Chunk], positions: list[Any], fed: int) -> Tensor:
    """Among the fed tokens, row after row. Rows are aligned on the right, so a position counts back from the end."""
    ends = [(row + 1) * fed - chunk.end for row, chunk in enumerate(chunks)]
    return torch.tensor([end + p for end, each in zip(ends, positions, strict=True) for p in each], dtype=torch.long)
