"""Which examples share a batch, and in what order. An epoch depends on the seed and its number alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.errors import InvalidInput
from .config import TrainerConfig
from .data import Examples, Indices

_ALMOST_NONE = 0.05


class ShuffledSampler:
    """Batches of every example once. With `lengths`, the first epoch starts with those of at most `boundary`."""

    def __init__(
        self, size: int, batch_size: int, seed: int = 42, lengths: ArrayLike | None = None, boundary: int = 10
    ) -> None:
        self._size, self._units_per_batch = size, batch_size
        self._seed, self._boundary = seed, boundary
        self._lengths = None if lengths is None else np.asarray(lengths)
        self._next_epoch = 0

    def __len__(self) -> int:
        return -(-self._size // self._units_per_batch)

    def __iter__(self) -> Iterator[list[int]]:
        """A new epoch on each pass, as a DataLoader's `batch_sampler`."""
        self._next_epoch += 1
        return (batch.tolist() for batch in self.batches(self._next_epoch - 1))

    def batches(self, epoch: int) -> list[Indices]:
        random = np.random.default_rng([self._seed, epoch])
        units = random.permutation(self._units(random))
        if epoch == 0 and self._lengths is not None:
            is_long = ~_is_short(self._lengths[units].max(axis=1), self._boundary)
            units = units[np.argsort(is_long, kind="stable")]
        step = self._units_per_batch
        return [units[start : start + step].ravel() for start in range(0, len(units), step)]

    def _units(self, random: np.random.Generator) -> Indices:
        """[units, examples]: a unit's examples are never parted."""
        return np.arange(self._size)[:, None]


class BalancedPairSampler(ShuffledSampler):
    """Batches of pairs, each a right and then a wrong example, of one group wherever the group has both.

    Every example is seen in each epoch; the rarer class is drawn again to match the other.
    """

    def __init__(
        self,
        labels: ArrayLike,
        groups: ArrayLike | None = None,
        batch_size: int = 16,
        seed: int = 42,
        lengths: ArrayLike | None = None,
        boundary: int = 10,
    ) -> None:
        labels = np.asarray(labels)
        self._classes = [np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)]
        sizes = [len(members) for members in self._classes]
        if not all(sizes) or sum(sizes) != len(labels):
            raise InvalidInput(f"Training needs both labels, 0 and 1, and no other; found {np.unique(labels)[:5]}")
        self._groups = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
        super().__init__(max(sizes), max(1, batch_size // 2), seed, lengths, boundary)

    def _units(self, random: np.random.Generator) -> Indices:
        shuffled = [random.permutation(members) for members in self._classes]
        # The k-th right example of a group meets the k-th wrong one.
        right_keys, wrong_keys = (self._group_and_rank(members) for members in shuffled)
        _, *matched = np.intersect1d(right_keys, wrong_keys, assume_unique=True, return_indices=True)
        sides = []
        for members, paired in zip(shuffled, matched, strict=True):
            again = np.resize(random.permutation(members), self._size - len(members))
            sides.append(np.concatenate([members[paired], np.delete(members, paired), again]))
        return np.stack(sides, axis=1)

    def _group_and_rank(self, members: Indices) -> Indices:
        groups = self._groups[members]
        order = np.argsort(groups, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return groups * len(self._groups) + ranks


def sampler_for(examples: Examples, config: TrainerConfig) -> ShuffledSampler:
    lengths = examples.column("length") if config.use_curriculum else None
    order = (config.batch_size, config.seed, lengths, config.curriculum_boundary)
    if (labels := examples.column("label")) is None:
        return ShuffledSampler(len(examples), *order)
    return BalancedPairSampler(labels, examples.column("group"), *order)


def _is_short(lengths: NDArray[Any], boundary: int) -> NDArray[np.bool_]:
    short = lengths <= boundary
    return short if short.mean() >= _ALMOST_NONE else lengths <= np.quantile(lengths, 0.25)


def evaluation_batches(size: int, batch_size: int, groups: NDArray[Any] | None) -> list[Indices]:
    """Every example once, in a fixed order. A batch runs over its size to finish a group."""
    groups = np.arange(size) if groups is None else groups
    order = np.argsort(groups, kind="stable")
    ends = np.searchsorted(groups[order], groups[order][batch_size - 1 :: batch_size], side="right")
    return np.split(order, np.unique(ends[ends < size]))
