"""The questions that made a verifier, as digests. A question that it has seen can neither test nor calibrate it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]


def digests(likenesses: Iterable[str]) -> Digests:
    return np.array([int(each[:16], 16) for each in likenesses], np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    trained: Digests
    validated: Digests

    def has(self, likenesses: Iterable[str]) -> NDArray[np.bool_]:
        return np.isin(digests(likenesses), np.append(self.trained, self.validated))

    def fault(self) -> str | None:
        return None if self.trained.dtype == self.validated.dtype == np.uint64 else "the digests are no whole numbers"
