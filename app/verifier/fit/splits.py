"""Train, validation, calibration and test, with no group in two of them."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidInput

MIN_GROUPS = 10
_DRAWS = 50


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
            f"Too few groups to split: {len(names)}, after merging those that share a question; {MIN_GROUPS} are needed"
        )
    test_end = max(1, round(test_split * len(names)))
    validation_end = test_end + max(1, round(val_split * len(names)))
    calibration_end = validation_end + min(round(calibration_split * len(names)), (len(names) - validation_end) // 2)
    for draw in range(_DRAWS):  # the first does, unless a class is very rare
        part = np.digitize(_places(names, f"{seed} {draw}"), [test_end, validation_end, calibration_end])[group_of_row]
        parts = [np.flatnonzero(part == number) for number in (3, 1, 0, 2)]
        if all({0, 1} <= set(labels[rows].tolist()) for rows in parts[:3]):
            return parts
    with_right, with_wrong = (len(set(group_of_row[labels == label])) for label in (1, 0))
    raise InvalidInput(
        "Too few groups to split: train, validation and test each need both classes, and right samples are in "
        f"{with_right} of {len(names)} groups, wrong ones in {with_wrong}"
    )


def split_unseen(
    groups: Sequence[str],
    trained: NDArray[np.bool_],
    validated: NDArray[np.bool_],
    val_split: float,
    test_split: float,
    seed: int,
) -> list[NDArray[np.int64]]:
    """The same four, for a verifier that has seen some of the rows. Those keep their split, and calibration takes all
    that validation and test do not need.
    """
    names, group_of_row = np.unique(np.array(groups, dtype=object), return_inverse=True)
    part = np.full(len(names), 3)
    part[group_of_row[validated]] = 1
    part[group_of_row[trained]] = 0
    if len(fresh := np.flatnonzero(part == 3)) < MIN_GROUPS:
        raise InvalidInput(
            f"Too few groups to calibrate on: the verifier has seen all but {len(fresh)}, and {MIN_GROUPS} are needed"
        )
    test_end = max(1, min(round(test_split * len(names)), len(fresh) // 2))
    lacking = max(1, round(val_split * len(names))) - int((part == 1).sum())
    validation_end = test_end + min(max(0, lacking), len(fresh) // 4)
    part[fresh] = np.array([2, 1, 3])[np.digitize(_places(names[fresh], f"{seed} 0"), [test_end, validation_end])]
    return [np.flatnonzero(part[group_of_row] == number) for number in range(4)]


def _places(names: NDArray[np.object_], seed: str) -> NDArray[np.int64]:
    """A shuffle that the order of the rows plays no part in."""
    return np.argsort(np.argsort([hashlib.sha256(f"{seed} {name}".encode()).hexdigest() for name in names]))
