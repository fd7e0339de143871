"""Runs pruning on stored answers, and chooses its horizon on validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from .arrays import Array
from .pruning import NONE_FINISHED, Pruning

TOLERATED_LOSS = 0.005  # of best-of-n accuracy
_LEAST_STRIDE = 4
_FURTHEST = 8  # times a long answer's length


@dataclass(frozen=True)
class Trace:
    """An answer's score after some of its tokens: at least each multiple of the stride, and the last."""

    counts: Array
    scores: Array
    finished: bool
    right: bool

    @property
    def length(self) -> int:
        return int(self.counts[-1])

    def score_at(self, length: int) -> float:
        return float(self.scores[np.searchsorted(self.counts, length)])


def spent(rule: Pruning | None, traces: Sequence[Trace], rival: float = NONE_FINISHED) -> list[int]:
    """The tokens that each of a question's answers gets. `rival` is the score of one that finished before.

    A token's state comes with the next token, so a row that is pruned has one more, and may end well with it.
    """
    lengths, running = [each.length for each in traces], set(range(len(traces)))
    for length in count(rule.stride, rule.stride) if rule else ():
        ended = [each for each, got in zip(traces, lengths, strict=True) if each.length == got <= length]
        finished = max([rival, *(float(each.scores[-1]) for each in ended if each.finished)])
        if not (scores := {at: traces[at].score_at(length) for at in sorted(running) if lengths[at] > length}):
            break
        assert rule
        for at in rule.behind(length, scores, finished):
            lengths[at] = length + 1
            running.remove(at)
    return lengths


def best_of(rule: Pruning | None, questions: Sequence[Sequence[Trace]]) -> tuple[Array, Array]:
    """For each question: whether the best answer that finished is right, and the tokens of them all."""
    right, tokens = [], []
    for traces in questions:
        lengths = spent(rule, traces)
        whole = [each for each, got in zip(traces, lengths, strict=True) if each.finished and got == each.length]
        right.append(bool(whole) and max(whole, key=lambda each: each.scores[-1]).right)
        tokens.append(sum(lengths))
    return np.array(right, float), np.array(tokens, float)


def rules_for(questions: Sequence[Sequence[Trace]], every: int) -> list[Pruning]:
    """From the gentlest to the harshest."""
    stride = every * -(-_LEAST_STRIDE // every)
    long = np.quantile([each.length for traces in questions for each in traces], 0.9)
    horizons = takewhile(lambda horizon: horizon >= 1, (_FURTHEST * long / 2 ** (step / 2) for step in count()))
    return [Pruning(horizon=each, stride=stride) for each in dict.fromkeys(max(stride, round(h)) for h in horizons)]


def fit_pruning(questions: Sequence[Sequence[Trace]], every: int) -> Pruning:
    """The harshest rule that keeps the accuracy, as every gentler one does. With nothing to compare, the gentlest."""
    chosen, *harsher = rules_for(questions, every)
    least = best_of(None, questions)[0].mean() - TOLERATED_LOSS
    for rule in harsher if max(map(len, questions)) > 1 else ():
        if best_of(rule, questions)[0].mean() < least:
            break
        chosen = rule
    return chosen
