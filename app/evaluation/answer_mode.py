"""Answer mode on the test questions, beside what a user has without it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..answer.fitting import fit_policy
from ..answer.guarantee import LEVELS, Guarantee
from ..answer.lines import Line, fit_line
from ..answer.policy import Policy
from ..answer.replay import NEVER, Episode, Outcomes, replay
from ..answer.signals import likelihoods
from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.deciding import guarantee_of
from ..verifier.fit.episodes import episodes_of
from ..verifier.fit.questions import lacks_label
from ..verifier.verifier import Verifier
from .metrics import Array, Bootstrap, Statistic, with_interval

OWN, RIVAL = "answer_mode", "logprob_policy"
_COVERAGES = np.arange(1, 21) / 20
_MOST_POINTS = 8


def answering(data: LabelledStates, verifier: Verifier, seed: int) -> dict[str, Any] | None:
    policy, guarantee, questions = verifier.policy, verifier.guarantee, data.questions
    if not (policy and guarantee and data.mode == "answer"):
        return None
    validation, calibration, test = (
        episodes_of(split, data, verifier, policy.greedy)
        for split in (questions.validation, questions.calibration, questions.test)
    )
    validation, calibration, unverified = by_logprob(validation, calibration, test)
    rival = fit_policy(Policy(n=policy.n, greedy=policy.greedy), validation, seed)
    guarantees = {OWN: guarantee, RIVAL: guarantee_of(rival, validation, calibration, data)}

    sampled = [each.taking(range(policy.greedy, len(each.right))) for each in test]
    rules: dict[str, Callable[[int], Outcomes]] = {
        OWN: lambda n: replay(policy.model_copy(update={"n": n}), test),
        RIVAL: lambda n: replay(rival.model_copy(update={"n": n}), unverified),
        "majority_vote": lambda n: _fixed(sampled, n, _majority),
        "best_of_n": lambda n: _fixed(sampled, n, _best),
    }
    sizes = sorted({round(n) for n in np.linspace(1, policy.n, _MOST_POINTS)})
    by_size = {name: [rule(n) for n in sizes] for name, rule in rules.items()}
    if policy.greedy:
        by_size["greedy"] = [_fixed(unverified, 1, _best)]
    outcomes = {name: runs[-1] for name, runs in by_size.items()}

    bootstrap = Bootstrap(np.unique([each.group for each in questions.test], return_inverse=True)[1], seed)
    measured = {name: bootstrap.measure(share_of(each.right)) for name, each in outcomes.items()}
    return {
        "questions": len(test),
        "n": policy.n,
        "unlabelled": {
            "sampled": sum(lacks_label(one) for each in questions.test for one in each.answers),
            "greedy": sum(lacks_label(each.greedy[1]) for each in questions.test if each.greedy),
        },
        "picks": {
            name: with_interval("accuracy", measured[name])
            | ({} if name == OWN else with_interval("lead", measured[OWN] - measured[name]))
            | _cost(each)
            for name, each in outcomes.items()
        },
        "best_accuracy": {name: each.best for name, each in guarantees.items()},
        "levels": [
            {"accuracy": level}
            | {name: _at(level, each, outcomes[name], bootstrap) for name, each in guarantees.items()}
            for level in LEVELS
            if level <= max(each.best for each in guarantees.values())
        ],
        "by_coverage": {name: _by_coverage(each) for name, each in outcomes.items() if name != "best_of_n"},
        "by_tokens": {
            name: [
                {"n": n, "accuracy": float(run.right.mean()), **_cost(run)} for n, run in zip(sizes, runs, strict=False)
            ]
            for name, runs in by_size.items()
        },
    }


def share_of(values: Array, among: Array | float = 1.0) -> Statistic:
    def statistic(weights: Array) -> float:
        counts = weights * among
        return float(counts @ values / counts.sum()) if counts.any() else np.nan

    return statistic


def by_logprob(validation: Sequence[Episode], *others: Sequence[Episode]) -> list[list[Episode]]:
    """The same splits, with nothing that was read from a state: scores are fitted to logprobs on validation."""
    answers = (answer for each in validation for answer in zip(each.candidates, each.right, strict=True))
    line = fit_line([(likelihoods(one), right) for one, right in answers])
    return [_rescored(split, line) for split in (validation, *others)]


def _rescored(episodes: Sequence[Episode], line: Line) -> list[Episode]:
    return [
        Episode(
            [
                replace(
                    one,
                    score=None if one.score is None else line.chance(likelihoods(one)),
                    unfamiliar=False,
                    readings={},
                )
                for one in each.candidates
            ],
            each.right,
            each.group,
        )
        for each in episodes
    ]


def _fixed(episodes: Sequence[Episode], n: int, pick: Callable[[Episode], tuple[float, float]]) -> Outcomes:
    """Always n answers. `pick` sees the finished ones, and gives its credit and its confidence."""
    rows = []
    for each in episodes:
        finished = [at for at, one in enumerate(each.candidates[:n]) if one.score is not None]
        picked = pick(each.taking(finished)) if finished else (0, NEVER)
        rows.append((*picked, n, sum(one.tokens for one in each.candidates[:n])))
    return Outcomes(*np.array(rows, float).T)


def _majority(episode: Episode) -> tuple[float, float]:
    """Tied answers share the credit."""
    votes = Counter(one.key for one in episode.candidates)
    support = np.array([votes[one.key] for one in episode.candidates])
    return float(np.mean(episode.right, where=support == support.max())), float(support.max())


def _best(episode: Episode) -> tuple[float, float]:
    scores = [one.score or 0 for one in episode.candidates]
    return episode.right[int(np.argmax(scores))], max(scores)


def _cost(outcomes: Outcomes) -> dict[str, float]:
    return {"samples": float(outcomes.samples.mean()), "tokens": float(outcomes.tokens.mean())}


def _at(level: float, guarantee: Guarantee, outcomes: Outcomes, bootstrap: Bootstrap) -> dict[str, Any] | None:
    """None where the level is refused."""
    if level > guarantee.best:
        return None
    given = (outcomes.confidence >= guarantee.cut(level).threshold).astype(float)
    figures = with_interval("coverage", bootstrap.measure(share_of(given)))
    return figures | (with_interval("right", bootstrap.measure(share_of(outcomes.right, given))) if given.any() else {})


def _by_coverage(outcomes: Outcomes) -> list[dict[str, float]]:
    """Cut in hindsight. Questions of equal confidence go in together."""
    thresholds = np.unique(np.quantile(outcomes.confidence, 1 - _COVERAGES, method="lower"))[::-1]
    return [
        {"coverage": float(given.mean()), "accuracy": float(outcomes.right[given].mean())}
        for given in outcomes.confidence >= thresholds[:, None]
    ]
