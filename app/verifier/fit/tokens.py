"""The states of a store's tokens, read from the disk a few rows at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...answer.arrays import Array
from ...answer.horizon import Trace
from ...core.errors import InvalidInput
from ...store.states import kept_tokens
from ..verifier import Verifier
from .answered import AnsweredStates
from .dataset import Split
from .questions import Asked
from .ranking import rows_by_group

VALUES_AT_ONCE = 2**25


def has_tokens(data: AnsweredStates) -> bool:
    strides = {store.manifest.every for store in (*data.stores, *data.greedy_stores)}
    return len(strides) == 1 and 0 not in strides


class TokenStates:
    """Rows are counted as in `AnsweredStates.states_at`."""

    def __init__(self, data: AnsweredStates) -> None:
        stores = [*data.stores, *data.greedy_stores]
        self.width, self.every = stores[0].manifest.width, stores[0].manifest.every
        self.skipped = int(data.subject == "texts")
        self._places = [(store, row) for store in stores for row in range(len(store))]
        self.sizes = np.concatenate([np.diff(store.token_offsets) for store in stores])

    def counts(self, row: int) -> Array:
        """The number, from 1, of each of a row's kept tokens."""
        store, own = self._places[row]
        return np.array(kept_tokens(store.samples[own].n_tokens, self.every), int)

    def read(self, layer: int, rows: Sequence[int] | Array) -> Tensor:
        """These rows' tokens, end to end. The files are mapped only meanwhile."""
        places = [self._places[row] for row in rows]
        mapped = {store: np.asarray(store.tokens(layer)) for store in {store for store, _ in places}}
        parts = [mapped[store][slice(*store.token_offsets[own : own + 2])] for store, own in places]
        return torch.from_numpy(np.concatenate(parts)).float()

    def each(self, layer: int, rows: Array) -> Iterator[Tensor]:
        batch = np.cumsum(self.sizes[rows]) * self.width // (VALUES_AT_ONCE // 8)
        for some in np.split(rows, np.flatnonzero(np.diff(batch)) + 1):
            yield from self.read(layer, some).split(self.sizes[some].tolist())

    def means(self, layer: int, rows: Array, shares: Sequence[float] = (1,)) -> Array:
        """`[rows, shares, width]`: the mean over the first such share of each row's tokens."""
        means = np.empty((len(rows), len(shares), self.width), np.float32)
        for at, states in enumerate(self.each(layer, rows)):
            counted = self.counted(states)
            for place, share in enumerate(shares):
                means[at, place] = counted[: max(1, round(share * len(counted)))].mean(0)
        if len(bad := np.flatnonzero(~np.isfinite(means).all((1, 2)))):
            store, own = self._places[rows[bad[0]]]
            raise InvalidInput(f"{store.path / store.file(layer, tokens=True)} has non-finite states, in row {own}")
        return means

    def spread(self, layer: int, rows: Array) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of a token's state."""
        count, sums = 0, torch.zeros(2, self.width, dtype=torch.float64)
        for counted in map(self.counted, self.each(layer, rows)):
            count, sums = count + len(counted), sums + torch.stack([counted.sum(0), counted.square().sum(0)])
        mean, square = sums / count
        return mean.float(), (square - mean.square()).clamp(min=1e-6).sqrt().float()

    def counted(self, states: Tensor) -> Tensor:
        """One row's tokens, less those that stay in no pool."""
        return states[min(self.skipped // self.every, len(states) - 1) :]

    def traces(self, verifier: Verifier, rows: Sequence[int] | Array) -> list[Trace]:
        traces = []
        for row in rows:
            store, own = self._places[row]
            (scores,), sample = verifier.token_scores(store, [own]), store.samples[own]
            traces.append(Trace(self.counts(row), scores, not sample.hit_cap, sample.label == 1))
        return traces

    def by_question(self, verifier: Verifier, split: Split, asked: Sequence[Asked]) -> list[list[Trace]]:
        """The questions that the model answered itself keep their cut-off answers, which cost tokens too."""
        groups = [each.rows for each in asked] or [split.rows[rows].tolist() for rows in rows_by_group(split.questions)]
        return [self.traces(verifier, rows) for rows in groups]

    def verify(self, layers: Sequence[int]) -> None:
        for store in dict.fromkeys(store for store, _ in self._places):
            for layer in layers:
                store.verify(store.file(layer, tokens=True))


def scores_at(verifier: Verifier, data: AnsweredStates, rows: Array) -> Array:
    """What a server would give these rows, whichever kind of head decides."""
    if verifier.checker and not verifier.running:
        return np.array([verifier.checker.read(each).score for each in data.readings(rows.tolist())])
    if verifier.running and verifier.running.decides:
        return np.array([each.scores[-1] for each in TokenStates(data).traces(verifier, rows)])
    return verifier.score(data.states_at(verifier.layer, rows))
