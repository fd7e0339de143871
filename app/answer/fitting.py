"""Fits a policy to validation questions: the blend that picks and rates an answer, and when to stop sampling."""

from collections.abc import Sequence

import numpy as np

from .candidate import pools_of
from .horizon import TOLERATED_LOSS, rules_for
from .lines import Line, fit_line
from .policy import Policy, Standing
from .replay import Episode, replay
from .signals import Signals, signals_of

PRICES = (0, *np.geomspace(0.002, 0.5, 25).round(4).tolist(), 1.01)
LEAST_SAVING = 0.1  # of tokens, for pruning to be worth its risk
_ORDERS = 8  # in which each question's samples are replayed
_REPLAYS = 1500  # are enough for a few weights


def fit_policy(blank: Policy, episodes: Sequence[Episode], seed: int, budget: float | None = None) -> Policy:
    """The cheapest one that is about as right as any. `budget` is the most samples per question, on average."""
    random, fixed = np.random.default_rng(seed), int(blank.greedy)
    orders = min(_ORDERS, -(-_REPLAYS // len(episodes))) if blank.n > 1 else 1
    episodes = [
        each.taking([*range(fixed), *(fixed + random.permutation(len(each.right) - fixed))][: blank.n])
        for each in episodes
        for _ in range(orders)
    ]
    weight = 1 / (orders * blank.n)  # a question counts once, however often it is replayed
    policy = blank.model_copy(update={"pick": _pick(episodes, weight)})
    courses = [[policy.standing(each.candidates[: at + 1]) for at in range(blank.n)] for each in episodes]
    right = np.array(
        [[_is_right(each, standing) for standing in course] for each, course in zip(episodes, courses, strict=True)]
    )
    steps = [
        (standing, now, outcomes[-1])
        for course, outcomes in zip(courses, right.tolist(), strict=True)
        for standing, now in zip(course, outcomes, strict=True)
        if standing.signals
    ]
    if not steps:
        return blank
    policy = policy.model_copy(update={"right": fit_line([(at.signals, now) for at, now, _ in steps], weight)})
    if blank.n == 1:
        return policy
    wrong = [(at.signals, at_last) for at, now, at_last in steps if not now and at.drawn < blank.n]
    policy = policy.model_copy(update={"rescue": fit_line(wrong, weight) if wrong else None})
    return policy.model_copy(update={"price": _price(policy, courses, right, budget)})


def reweighed(policy: Policy, examples: Sequence[tuple[Signals, bool]]) -> Policy:
    """With its confidence fitted to labelled decisions. It picks and stops as before, so their signals stay true."""
    return policy.model_copy(update={"final": fit_line(examples, c=0.1)})


def pruned_if_it_pays(policy: Policy, episodes: Sequence[Episode], every: int) -> Policy:
    """With the harshest rule that keeps the accuracy, as every gentler one does, if that saves enough."""
    whole, chosen = replay(policy, episodes), policy
    for rule in rules_for([each.traces for each in episodes], every):
        outcomes = replay(pruned := policy.model_copy(update={"pruning": rule}), episodes)
        if outcomes.right.mean() < whole.right.mean() - TOLERATED_LOSS:
            break
        if outcomes.tokens.sum() <= (1 - LEAST_SAVING) * whole.tokens.sum():
            chosen = pruned
    return chosen


def _is_right(episode: Episode, standing: Standing) -> bool:
    return episode.right[standing.leader] and bool(standing.signals) and not standing.declined


def _pick(episodes: Sequence[Episode], weight: float) -> Line | None:
    """From pairs of a right and a wrong answer to one question, so what they share plays no part."""
    pairs: list[tuple[Signals, bool]] = []
    for each in episodes:
        for drawn in range(2, len(each.right) + 1):
            rivals = [(signals_of(pool), each.right[pool.leader]) for pool in pools_of(each.candidates[:drawn])]
            pairs += [
                ({name: sign * (good[name] - bad[name]) for name in good}, sign > 0)
                for good, is_right in rivals
                if is_right
                for bad, is_also_right in rivals
                if not is_also_right
                for sign in (1, -1)
            ]
    return fit_line(pairs, weight / 2) if pairs else None


def _price(policy: Policy, courses: Sequence[Sequence[Standing]], right: np.ndarray, budget: float | None) -> float:
    gains = np.array([list(map(policy.gain, course)) for course in courses])
    accuracies = {}
    for price in PRICES:
        ends = (gains < price).argmax(1)
        if budget is None or ends.mean() + 1 <= budget or price == PRICES[-1]:
            accuracies[price] = right[np.arange(len(ends)), ends].mean()
    return max(price for price, accuracy in accuracies.items() if accuracy >= max(accuracies.values()) - TOLERATED_LOSS)
