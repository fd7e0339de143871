"""Train, validation, calibration and test, with no group in two of them."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from ...core.errors import InvalidInput
from ...store.states import Sample

MIN_GROUPS = 10
_DRAWS = 50


def merged_groups(samples: Sequence[Sample]) -> list[str]:
    """Each sample's group, where groups that share a whole example go by the first of their names."""
    groups = DisjointSet(sample.group for sample in samples)
    first_seen: dict[tuple[str | None, str], str] = {}
    for sample in samples:
        example = (sample.prompt_digest or sample.question, sample.text)
        groups.merge(sample.group, first_seen.setdefault(example, sample.group))
    names = {groups[first]: first for first in map(min, groups.subsets())}
    return [names[groups[sample.group]] for sample in samples]


def split_by_group(
    groups: Sequence[str],
    labels: NDArray[np.float32],
    val_split: float,
    test_split: float,
    seed: int,
    calibration_split: float = 0,
) -> list[NDArray[np.int64]]:
    """Row numbers of train, validation and test, each with both classes, and of calibration.

    Calibration takes its groups from train, and at most half of them.
    """
    right, wrong = int((labels == 1).sum()), int((labels == 0).sum())
    if not right or not wrong:
        raise InvalidInput(
            f"A verifier needs both classes, and there are {right} right and {wrong} wrong samples "
            f"({len(labels) - right - wrong} more were cut off or have no label)"
        )
    names, group_of_row = np.unique(np.array(groups, dtype=object), return_inverse=True)
    if len(names) < MIN_GROUPS:
        raise InvalidInput(
            f"Too few groups to split: {len(names)}, after merging those that share an example; {MIN_GROUPS} are needed"
        )
    test_end = max(1, round(test_split * len(names)))
    validation_end = test_end + max(1, round(val_split * len(names)))
    calibration_end = validation_end + min(round(calibration_split * len(names)), (len(names) - validation_end) // 2)
    for draw in range(_DRAWS):  # the first does, unless a class is very rare
        keys = [hashlib.sha256(f"{seed} {draw} {name}".encode()).hexdigest() for name in names]
        part = np.digitize(np.argsort(np.argsort(keys)), [test_end, validation_end, calibration_end])[group_of_row]
        parts = [np.flatnonzero(part == number) for number in (3, 1, 0, 2)]
        if all({0, 1} <= set(labels[rows].tolist()) for rows in parts[:3]):
            return parts
    with_right, with_wrong = (len(set(group_of_row[labels == label])) for label in (1, 0))
    raise InvalidInput(
        "Too few groups to split: train, validation and test each need both classes, and right samples are in "
        f"{with_right} of {len(names)} groups, wrong ones in {with_wrong}"
    )
