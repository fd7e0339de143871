"""Fits the answer policy on validation, then calibrates it. Nothing here reads the test split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.horizon import rules_for
from ..verifier.fit.logistic import tuned_head
from ..verifier.heads import Head
from ..verifier.verifier import Verifier
from .calibration import calibrate
from .guarantee import Guarantee
from .policy import Line, Policy
from .questions import Question
from .replay import Episode, episodes_of, prompt_states, replay

PRICES = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07, 0.08, 0.1, 0.15, 0.25, 1.0)
TOLERATED_LOSS = 0.005  # of accuracy, for the sake of fewer samples
BUDGET = 0.3  # of n, on average. Past it, a sample mends little
LEAST_SAVING = 0.1  # of tokens, for pruning to be worth its risk
_ORDERS = 4  # in which each question's samples are replayed
_REPLAYS = 2000  # are enough for a few weights


def with_policy(verifier: Verifier, data: LabelledStates, seed: int) -> Verifier:
    """Answers that the model did not write itself give a policy with nothing fitted, and no guarantee."""
    recipe, questions = verifier.recipe, data.questions
    if recipe is None or data.subject == "texts":
        return verifier
    if not (questions.train and questions.validation and questions.test):
        return replace(verifier, policy=Policy(n=recipe.n))
    greedy = all(each.greedy for split in questions for each in split)
    verifier = replace(verifier, promise=_promise(data))
    validation, calibration = (
        episodes_of(split, data, verifier, greedy)
        for split in (questions.validation, independent(questions.calibration))
    )
    policy = fit_policy(Policy(n=recipe.n if recipe.sampling_temperature else 1, greedy=greedy), validation, seed)
    if verifier.running:
        policy = _pruned_if_it_pays(policy, validation, verifier.running.every)
    return replace(verifier, policy=policy, guarantee=guarantee_of(policy, validation, calibration, data))


def independent(questions: Sequence[Question]) -> list[Question]:
    """One question of each cluster, as the binomial bound assumes."""
    return list({each.cluster: each for each in questions}.values())


def guarantee_of(
    policy: Policy, validation: Sequence[Episode], calibration: Sequence[Episode], data: LabelledStates
) -> Guarantee:
    share = max(1, len(calibration)) / sum(map(len, data.questions))
    return calibrate(replay(policy, validation).confidence, replay(policy, calibration), share)


def fit_policy(blank: Policy, episodes: Sequence[Episode], seed: int) -> Policy:
    random, fixed = np.random.default_rng(seed), int(blank.greedy)
    orders = min(_ORDERS, -(-_REPLAYS // len(episodes)))
    episodes = [
        each.taking([*range(fixed), *(fixed + random.permutation(len(each.right) - fixed))])
        for each in episodes
        for _ in range(orders)
    ]
    steps = [
        (standing, each.right[standing.leader], each.right[standings[-1].leader])
        for each in episodes
        for standings in [each.standings(blank.n)]
        for standing in standings
        if standing.evidence
    ]
    if not steps:
        return blank
    weight = 1 / (orders * blank.n)  # a question counts once, however often it is replayed
    policy = blank.model_copy(update={"right": fit_line([(at.evidence, now) for at, now, _ in steps], weight)})
    if wrong := [(at.evidence, at_last) for at, now, at_last in steps if not now and at.drawn < blank.n]:
        policy = _cheapest(policy.model_copy(update={"rescue": fit_line(wrong, weight)}), episodes)
    return policy


def fit_line(examples: Sequence[tuple[Sequence[float], bool]], weight: float = 1) -> Line:
    """Half an example of each class at the mean keeps it defined where there is only one."""
    values, labels = zip(*examples, strict=True)
    scaler = StandardScaler().fit(values)
    standard = np.vstack([scaler.transform(values), np.zeros((2, len(scaler.mean_)))])
    model = LogisticRegression(max_iter=1000).fit(standard, [*labels, False, True], [weight] * len(labels) + [0.5, 0.5])
    weights = model.coef_[0] / scaler.scale_
    return Line(weights=weights.tolist(), bias=float(model.intercept_[0] - weights @ scaler.mean_))


def _cheapest(policy: Policy, episodes: Sequence[Episode]) -> Policy:
    """Of the prices that keep to the budget, the highest that is about as accurate as any."""
    tried = []
    for price in PRICES:
        priced = policy.model_copy(update={"price": price})
        outcomes = replay(priced, episodes)
        if outcomes.samples.mean() <= max(2, BUDGET * policy.n) or price == PRICES[-1]:
            tried.append((priced, outcomes.right.mean()))
    best = max(accuracy for _, accuracy in tried)
    return [priced for priced, accuracy in tried if accuracy >= best - TOLERATED_LOSS][-1]


def _pruned_if_it_pays(policy: Policy, episodes: Sequence[Episode], every: int) -> Policy:
    """With the harshest rule that keeps the accuracy, as every gentler one does, if that saves enough."""
    whole, chosen = replay(policy, episodes), policy
    for rule in rules_for([each.traces for each in episodes], every):
        outcomes = replay(pruned := policy.model_copy(update={"pruning": rule}), episodes)
        if outcomes.right.mean() < whole.right.mean() - TOLERATED_LOSS:
            break
        if outcomes.tokens.sum() <= (1 - LEAST_SAVING) * whole.tokens.sum():
            chosen = pruned
    return chosen


def _promise(data: LabelledStates) -> Head | None:
    splits = data.questions.train, data.questions.validation
    train, held = (np.array([any(one.label for one in each.answers) for each in split], float) for split in splits)
    if not (data.has_prompts and np.ptp(train) and np.ptp(held)):
        return None
    return tuned_head(prompt_states(splits[0], data), train, prompt_states(splits[1], data), held)[0]
