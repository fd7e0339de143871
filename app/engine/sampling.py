"""How an answer's tokens are chosen, and where it ends."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..api.sampling import Options
from ..model.grammar import Grammar


@dataclass(frozen=True)
class Sampling(Options):
    max_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The tokens of `logit_bias`, and their amounts."""
        return np.fromiter(self.logit_bias, np.int64), np.fromiter(self.logit_bias.values(), np.float32)
