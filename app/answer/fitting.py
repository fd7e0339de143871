"""Fits a policy to validation questions: the blend that picks and rates an answer, and when to stop sampling."""

from collections.abc import Sequence

import numpy as np

from .arrays import Array
from .candidate import pools_of
from .horizon import TOLERATED_LOSS, rules_for
from .lines import Line, fit_line
from .policy import Policy, Standing
from .replay import Episode, replay
from .signals import Signals, signals_of

PRICES = (0, *np.geomspace(0.002, 0.5, 25).round(4).tolist(), 1.01)
LEAST_SAVING = 0.1  # of tokens, for pruning to be worth its risk
_BLEND_HANDICAP = 0.3  # over the root of the questions: about the standard error of a difference in accuracy
_ORDERS = 8  # in which each question's samples are replayed
_REPLAYS = 1000  # are enough for a few weights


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
    handicap = _BLEND_HANDICAP / np.sqrt(len(episodes) / orders)
    policy = blank.model_copy(update={"pick": _pick(blank, episodes, weight, handicap)})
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
    return policy.model_copy(update={"price": _price(policy, courses, right, orders, budget)})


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


def _pick(blank: Policy, episodes: Sequence[Episode], weight: float, handicap: float) -> Line | None:
    """The best score, the weighted vote, or a blend. That is fitted to these very questions, so must win clearly."""

    def accuracy(pick: Line | None) -> float:
        policy, sizes = blank.model_copy(update={"pick": pick}), range(-(-blank.n // 2), blank.n + 1)
        return float(
            np.mean([_is_right(each, policy.standing(each.candidates[:n])) for each in episodes for n in sizes])
        )

    if blank.n == 1:
        return None
    rivals = [(None, 0.0), (Line(weights={"score": 1}), 0.0), (_blend(episodes, weight), handicap)]
    return max(rivals, key=lambda each: accuracy(each[0]) - each[1])[0]


def _blend(episodes: Sequence[Episode], weight: float) -> Line | None:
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


def _price(
    policy: Policy, courses: Sequence[Sequence[Standing]], right: Array, orders: int, budget: float | None
) -> float:
    """Raised until it would cost accuracy, and on until it keeps to the budget.

    Where sampling plainly helps, a loss also counts if validation cannot rule it out, or the policy expects it.
    """
    gains = np.array([list(map(policy.gain, course)) for course in courses])
    ends = [(gains < price).argmax(1) for price in PRICES]
    accuracy = np.array([right[np.arange(len(each)), each].reshape(-1, orders).mean(1) for each in ends])
    losses = accuracy[0] - accuracy  # [prices, questions]
    loss, error = losses.mean(1), losses.std(1) / np.sqrt(losses.shape[1])
    too_dear = loss > TOLERATED_LOSS
    if loss[-1] > 2 * error[-1]:
        forgone = np.array([gains[np.arange(len(each)), each].clip(0, 1).mean() for each in ends])
        too_dear |= (loss + error > 2 * TOLERATED_LOSS) | (forgone > 3 * TOLERATED_LOSS)
    last = len(PRICES) - 1
    harmless = last if not too_dear[-1] else int(too_dear.argmax()) - 1
    affordable = next((at for at, each in enumerate(ends) if budget is None or each.mean() + 1 <= budget), last)
    return PRICES[max(harmless, affordable)]
