"""The decisions that a server would make on the test questions, beside what a user has without them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..answer.arrays import Array
from ..answer.fitting import fit_policy
from ..answer.guarantee import Guarantee
from ..answer.lines import Line, fit_line
from ..answer.policy import Policy
from ..answer.replay import NEVER, Episode, Outcomes, replay
from ..answer.signals import likelihoods
from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.deciding import guarantee_of
from ..verifier.fit.episodes import episodes_of
from ..verifier.fit.questions import lacks_label
from ..verifier.verifier import Verifier
from .best_of_n import PickFigures, majority_pick, top_pick
from .levels import Served, Trial
from .metrics import Bootstrap, has_both, numbered
from .ratings import Kept, Rating, behind

OWN, RIVAL = "answer_mode", "logprob_policy"
_COVERAGES = np.arange(1, 21) / 20
_MOST_POINTS = 8


@dataclass(frozen=True)
class Level:
    """None where that policy's calibration refuses it."""

    accuracy: float
    answer_mode: Served | None
    logprob_policy: Served | None


@dataclass(frozen=True)
class Spent:
    n: int
    accuracy: float
    samples: float
    tokens: float


@dataclass(frozen=True)
class Answering:
    """In check mode each question is one supplied answer, and to answer is to accept it."""

    questions: int
    groups: int
    unanswerable: int
    n: int
    unlabelled: dict[str, int]
    confidence: dict[str, Rating]  # of the answer that each rule gives. This is what is served
    picks: dict[str, PickFigures]
    best_accuracy: dict[str, float]
    levels: list[Level]
    by_coverage: dict[str, list[Kept]]
    by_tokens: dict[str, list[Spent]]


def answering(data: LabelledStates, verifier: Verifier, seed: int) -> Answering | None:
    policy, guarantee, questions = verifier.policy, verifier.guarantee, data.questions
    if not (policy and guarantee and questions.test):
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
    }
    if policy.n > 1:
        rules["majority_vote"] = lambda n: _fixed(sampled, n, _majority)
        rules["weighted_vote"] = lambda n: _fixed(sampled, n, _weighted)
        rules["best_of_n"] = lambda n: _fixed(sampled, n, _best)
    sizes = sorted({round(n) for n in np.linspace(1, policy.n, _MOST_POINTS)})
    by_size = {name: [rule(n) for n in sizes] for name, rule in rules.items()}
    if policy.greedy:
        by_size["greedy"] = [_fixed(unverified, 1, _best)]
    outcomes = {name: runs[-1] for name, runs in by_size.items()}

    trial, greedy = Trial(questions.test, seed), [each.greedy[1] for each in questions.test if each.greedy]
    right = {name: trial.bootstrap.share(each.right) for name, each in outcomes.items()}
    rated = {name: rate_confidence(outcomes[name], trial.bootstrap) for name in (OWN, RIVAL, "greedy") if name in right}

    def served(name: str, level: float) -> Served | None:
        own = guarantees[name]
        return trial.at(level, own.threshold(level), outcomes[name]) if level <= own.best else None

    return Answering(
        questions=len(test),
        groups=len({each.group for each in questions.test}),
        unanswerable=int(trial.unanswerable.sum()),
        n=policy.n,
        unlabelled={
            "sampled": sum(lacks_label(one) for each in questions.test for one in each.answers),
            "greedy": sum(lacks_label(one) and not one.label_source for one in greedy),
        },
        confidence={name: each if name == OWN else behind(rated[OWN], each) for name, each in rated.items()},
        picks={
            name: PickFigures(right[name], None if name == OWN else right[OWN] - right[name], None, *_cost(each))
            for name, each in outcomes.items()
        },
        best_accuracy={name: each.best for name, each in guarantees.items()},
        levels=[Level(level, served(OWN, level), served(RIVAL, level)) for level in _levels(guarantees)],
        by_coverage={
            name: _by_coverage(outcomes[name]) for name in (OWN, RIVAL, "majority_vote", "greedy") if name in right
        },
        by_tokens={
            name: [Spent(n, float(run.right.mean()), *_cost(run)) for n, run in zip(sizes, runs, strict=False)]
            for name, runs in by_size.items()
        },
    )


def rate_confidence(outcomes: Outcomes, bootstrap: Bootstrap) -> Rating:
    """A question that no threshold would answer ranks lowest, and has no probability to be calibrated."""
    confidence, right = outcomes.confidence, outcomes.right
    if not has_both(right):
        return Rating()
    return Rating(
        bootstrap.auroc(right, confidence), ece=bootstrap.calibration_error(confidence, right, confidence >= 0)
    )


def by_logprob(validation: Sequence[Episode], *others: Sequence[Episode]) -> list[list[Episode]]:
    """The same splits, with nothing that was read from a state: scores are fitted to logprobs on validation."""
    answers = (answer for each in validation for answer in zip(each.candidates, each.right, strict=True))
    line = fit_line([(likelihoods(one), right) for one, right in answers])
    return [[_rescored(each, line) for each in split] for split in (validation, *others)]


def _rescored(episode: Episode, line: Line) -> Episode:
    candidates = [
        replace(one, score=None if one.score is None else line.chance(likelihoods(one)), unfamiliar=False, readings={})
        for one in episode.candidates
    ]
    return Episode(candidates, episode.right, episode.group)


def _levels(guarantees: dict[str, Guarantee]) -> list[float]:
    """Those on offer, and the round ones that only logprobs reach."""
    own, rival = ([each["accuracy"] for each in guarantees[name].offers()] for name in (OWN, RIVAL))
    return sorted({*own, *rival[:-1]})


def _fixed(episodes: Sequence[Episode], n: int, pick: Callable[[Episode], tuple[float, float]]) -> Outcomes:
    """Always n answers. `pick` sees the finished ones, and gives its credit and its confidence."""
    rows = []
    for each in episodes:
        finished = [at for at, one in enumerate(each.candidates[:n]) if one.score is not None]
        picked = pick(each.taking(finished)) if finished else (0, NEVER)
        rows.append((*picked, n, sum(one.tokens for one in each.candidates[:n])))
    return Outcomes(*np.array(rows, float).T)


def _majority(episode: Episode, weights: Array | None = None) -> tuple[float, float]:
    votes = numbered([one.key for one in episode.candidates])
    credit = majority_pick(votes, np.array(episode.right), len(votes), np.random.default_rng(0), weights)
    return credit, float(np.bincount(votes, weights).max())


def _weighted(episode: Episode) -> tuple[float, float]:
    return _majority(episode, np.array([one.score for one in episode.candidates], float))


def _best(episode: Episode) -> tuple[float, float]:
    scores = np.array([one.score for one in episode.candidates], float)
    return top_pick(scores, np.array(episode.right, float), len(scores)), float(scores.max())


def _cost(outcomes: Outcomes) -> tuple[float, float]:
    return float(outcomes.samples.mean()), float(outcomes.tokens.mean())


def _by_coverage(outcomes: Outcomes) -> list[Kept]:
    """Questions of equal confidence go in together."""
    thresholds = np.unique(np.quantile(outcomes.confidence, 1 - _COVERAGES, method="lower"))[::-1]
    kept = outcomes.confidence >= thresholds[:, None]
    return [Kept(float(given.mean()), float(outcomes.right[given].mean())) for given in kept]
