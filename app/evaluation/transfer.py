"""Whether a verifier carries over to another store, and whether each of its levels holds there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..answer.arrays import Array
from ..answer.replay import NEVER, replay
from ..verifier.fit.answered import AnsweredStates
from ..verifier.fit.episodes import episodes_of
from ..verifier.fit.questions import Asked, one_copy_each
from ..verifier.verifier import Verifier
from .answer_mode import rate_confidence
from .levels import Served, Trial
from .metrics import Figure
from .ratings import Rating

_SMALL_FALL, _VAGUE = 0.03, 0.15  # in AUROC: what is no loss, and the noise past which nothing can be said


@dataclass(frozen=True)
class LevelHere:
    accuracy: float
    served: Served
    logprobs: Served  # the first answer, for as many questions, taken by its logprob


@dataclass(frozen=True)
class Transfer:
    carries_over: bool | None  # None where the figures cannot tell
    auroc_in_training: float | None
    confidence: Rating | None = None
    levels: list[LevelHere] = field(default_factory=list)
    untested: str | None = None  # why its levels could not be tried


def unseen_rows(data: AnsweredStates, verifiers: Sequence[Verifier]) -> Array:
    """Those of groups in which no question, nor a near copy of one, trained any of these verifiers."""
    seen = np.any([each.seen.has(data.likenesses) for each in verifiers if each.seen], 0)
    known = {data.groups[row] for row in np.flatnonzero(seen)}
    return np.array([group not in known for group in data.groups])


def trial_questions(data: AnsweredStates, counted: Array, seed: int) -> list[Asked]:
    judged = [each for each in data.asked if each.is_judged and counted[each.rows[0]]]
    return one_copy_each(judged, seed) if any(one.label is not None for each in judged for one in each.answers) else []


def transfer(
    verifier: Verifier,
    rating: Rating,
    thresholds: Mapping[float, float],
    data: AnsweredStates,
    questions: Sequence[Asked],
    trial: Trial | None,
) -> Transfer:
    quality = verifier.quality or {}
    before = Figure(quality["auroc"], *quality["auroc_interval"]) if "auroc" in quality else None
    found = Transfer(_carries_over(before, rating.auroc), before.value if before else None)
    if not (verifier.policy and verifier.mode):
        return found
    if (cause := _obstacle(verifier, data, questions)) or not trial:
        return replace(found, untested=cause if thresholds else None)
    episodes = episodes_of(questions, data, verifier, verifier.policy.greedy)
    outcomes, first = replay(verifier.policy, episodes), [each.candidates[0] for each in episodes]
    plain = replace(
        outcomes,
        right=np.array([each.right[0] for each in episodes], float),
        confidence=np.array([NEVER if one.score is None else 1 / (1 - min(one.logprob, 0)) for one in first]),
    )
    surest, levels = np.append(np.inf, np.sort(plain.confidence)[::-1]), []
    for accuracy, threshold in thresholds.items():
        served = trial.at(accuracy, threshold, outcomes)
        levels.append(LevelHere(accuracy, served, trial.at(accuracy, max(0, surest[served.answered]), plain)))
    return replace(found, confidence=rate_confidence(outcomes, trial.bootstrap), levels=levels)


def _carries_over(before: Figure | None, here: Figure | None) -> bool | None:
    if not (before and here):
        return None
    fall, noise = before.value - here.value, math.hypot(before.value - before.low, here.high - here.value)
    if fall > max(noise, _SMALL_FALL):
        return False
    return True if fall <= max(noise / 2, _SMALL_FALL) and noise < _VAGUE and here.low > 0.5 else None


def _obstacle(verifier: Verifier, data: AnsweredStates, questions: Sequence[Asked]) -> str | None:
    """A level is tried only on answers that a server could have drawn for it."""
    policy, theirs, ours = verifier.policy, verifier.recipe, data.recipe
    assert policy and theirs
    if not ours or data.mode != verifier.mode:
        return f"the store does not hold {verifier.trained_on} from collect"
    if not questions:
        return "the store has no judged questions that are new to it"
    ours = ours.fitted_to([each.answers[0] for each in questions]).model_copy(update={"grading": theirs.grading})
    if ours.identity(data.mode == "answer") != theirs.identity(data.mode == "answer"):
        return "the store was not collected with its recipe"
    if policy.greedy and not all(each.greedy for each in questions):
        return "the store lacks the greedy answers"
    if len(questions[0].answers) + policy.greedy < policy.n:
        return f"it draws up to {policy.n} answers, and the store has fewer to a question"
    if not {*verifier.layers} <= {*data.layers} or (verifier.promise and not data.has_prompts):
        return f"it reads the layers {verifier.layers} and the prompt's state, and the store lacks some"
    return None
