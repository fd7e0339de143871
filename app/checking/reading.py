"""An answer as our model read it, token by token."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..core.errors import InvalidInput
from ..data.question import Question
from ..store.states import StateStore


@dataclass(frozen=True, eq=False)
class Reading:
    """The tokens include the end token, which ends where the answer does."""

    answer: str
    question: Question
    ends: Sequence[int]  # in code points
    logprobs: Sequence[float]
    states: Mapping[int, NDArray[np.floating]]  # [tokens, width] by layer

    @property
    def bounds(self) -> NDArray[np.int64]:
        """`[tokens, 2]`: each token's start and end. The tokens of one character all have that character."""
        ends = np.asarray(self.ends, np.int64)
        starts = np.concatenate([[0], ends])[np.searchsorted(ends, ends)]
        return np.stack([starts, ends], 1)


def readings_of(store: StateStore, rows: Iterable[int] | None = None) -> Iterator[Reading]:
    """The states stay on the disk until they are used."""
    offsets, tokens = store.token_offsets, {layer: store.tokens(layer) for layer in store.layers}
    for row in range(len(store)) if rows is None else rows:
        sample, own = store.samples[row], slice(offsets[row], offsets[row + 1])
        if sample.token_ends is None or sample.token_logprobs is None:
            raise InvalidInput(f"{store.path} does not say where the tokens of {sample.id!r:.80} lie: use mode check")
        states = {layer: each[own] for layer, each in tokens.items()}
        yield Reading(sample.text, sample.asked, sample.token_ends, sample.token_logprobs, states)
