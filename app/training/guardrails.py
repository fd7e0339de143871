"""Signs, checked after each epoch, that a run has gone wrong."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

BINS = 10
MAX_TOTAL_LOSS = 5
MIN_MEAN_SCORE = 0.25
MIN_CALIBRATION = 0.7

Tally = NDArray[np.float64]  # [3, BINS]: per score bin, the count, the sum of scores and the sum of labels


def tally(scores: ArrayLike = (), labels: ArrayLike = ()) -> Tally:
    scores, labels = np.asarray(scores, dtype=np.float64), np.asarray(labels, dtype=np.float64)
    bins = np.digitize(scores, np.arange(1, BINS) / BINS)
    return np.array([np.bincount(bins, weights, BINS) for weights in (None, scores, labels)], dtype=np.float64)


def alerts(total_loss: float, seen: Tally) -> list[str]:
    found = []
    if total_loss > MAX_TOTAL_LOSS:
        found.append(f"total loss {total_loss:.2f} is over {MAX_TOTAL_LOSS}")
    counts, scores, labels = seen
    if counts.any():
        if (mean := scores.sum() / counts.sum()) < MIN_MEAN_SCORE:
            found.append(
                f"scores have collapsed: their mean on balanced batches, {mean:.2f}, is under {MIN_MEAN_SCORE}"
            )
        if (calibration := 1 - np.abs(scores - labels).sum() / counts.sum()) < MIN_CALIBRATION:
            found.append(f"calibration score (1 - ECE) {calibration:.2f} is under {MIN_CALIBRATION}")
    return found
