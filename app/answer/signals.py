"""What a policy can know of an answer, by name.

A stored policy lists the names that it reads, so a signal is added here and never changed or removed. Fitting takes up
a new one by itself. One that comes from a state also needs its reading, in `Scorer.readings`.
"""

import math
from collections.abc import Callable, Mapping

from .candidate import LEAST_SCORE, Candidate, Pool

Signals = Mapping[str, float]


def logit(chance: float) -> float:
    chance = min(max(chance, LEAST_SCORE), 1 - LEAST_SCORE)
    return math.log(chance / (1 - chance))


# The model's own confidence, on scales that suit short answers and long ones.
_OF_LOGPROB: dict[str, Callable[[float, int], float]] = {
    "probability": lambda logprob, _: math.exp(logprob),
    "surprise": lambda logprob, _: -math.log1p(-logprob),
    "mean_logprob": lambda logprob, tokens: logprob / tokens,
    "length": lambda _, tokens: math.log(tokens),
}

_OF_POOL: dict[str, Callable[[Pool], float]] = {
    "score": lambda pool: logit(pool.best.score or 0),
    "layers": lambda pool: pool.best.readings.get("layers", 0),
    "promise": lambda pool: pool.drawn[-1].readings.get("promise", 0),
    "vote_share": lambda pool: pool.weight / sum(pool.weights),
    "agreement": lambda pool: len(pool.members) / len(pool.drawn),
    "drawn": lambda pool: math.log(len(pool.drawn)),
    "votes": lambda pool: math.log(len(pool.members)),
    "rivals": lambda pool: math.log(len(pool.weights)),
    "first": lambda pool: float(pool.members[0] == 0),
}

NAMES = (*_OF_LOGPROB, *_OF_POOL)


def likelihoods(candidate: Candidate) -> dict[str, float]:
    logprob, tokens = min(candidate.logprob, 0), max(1, candidate.tokens)
    return {name: signal(logprob, tokens) for name, signal in _OF_LOGPROB.items()}


def signals_of(pool: Pool) -> dict[str, float]:
    return likelihoods(pool.best) | {name: signal(pool) for name, signal in _OF_POOL.items()}
