"""Gives a scorer its policy, from validation, and its guarantee, from calibration. Test plays no part."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...answer.calibration import calibrate
from ...answer.candidate import Candidate
from ...answer.fitting import fit_policy, pruned_if_it_pays
from ...answer.guarantee import Guarantee
from ...answer.policy import Policy
from ...answer.replay import Episode, replay
from ...checking.fitting import fit_checker
from ...core.errors import InvalidInput
from ..heads import Head
from ..seen import Seen
from ..verifier import Verifier
from .dataset import LabelledStates
from .episodes import checked_episode, episodes_of, prompt_states
from .logistic import tuned_head


def with_policy(verifier: Verifier, data: LabelledStates, seed: int, budget: float | None = None) -> Verifier:
    verifier = replace(verifier, seen=data.seen())
    if not data.mode:
        return verifier
    if data.mode == "check" and data.weak:  # real answers are all unlike made ones
        verifier = replace(verifier, familiarity=None)
    if data.mode == "check" and all(each.answers[0].token_ends is not None for each in data.asked):
        return _with_checker(verifier, data, seed)
    return _calibrated(replace(verifier, promise=_promise(data)), data, seed, budget)


def recalibrated(verifier: Verifier, data: LabelledStates, seed: int, budget: float | None = None) -> Verifier:
    """The same heads, for the precision and the questions of `data`. The policy stays, where it still applies."""
    assert verifier.seen
    if data.mode != verifier.mode:
        raise InvalidInput(f"The verifier was trained on {verifier.trained_on}, and the stores hold {data.subject}")
    if data.weak:
        raise InvalidInput("Calibrating needs labels that can certify, and too few of the stores' questions have them")
    for store in (*data.stores, *data.greedy_stores):
        verifier.check_fits(store)
    if lacking := sorted({*verifier.layers} - {*data.layers}):
        raise InvalidInput(f"The verifier also reads the layers {lacking}: collect with layers {verifier.layers}")
    old, new = (each and (each.identity(data.mode == "answer"), each.n) for each in (verifier.recipe, data.recipe))
    applies = verifier.checker or (verifier.guarantee and old == new and budget is None)
    kept = verifier.policy if applies else None
    seen = Seen(verifier.seen.trained, np.union1d(verifier.seen.validated, data.seen().validated))
    origin = data.origin.model_dump(include={"dtype", "fingerprint", "model"})
    return _calibrated(replace(verifier, recipe=data.recipe, seen=seen, **origin), data, seed, budget, kept)


def guarantee_of(
    policy: Policy, validation: Sequence[Episode], calibration: Sequence[Episode], data: LabelledStates
) -> Guarantee:
    share = max(1, len(calibration)) / sum(map(len, data.questions))
    return calibrate(replay(policy, validation), replay(policy, calibration), share)


def _with_checker(verifier: Verifier, data: LabelledStates, seed: int) -> Verifier:
    """It cross-validates by itself, so it learns from validation too, and its score is the confidence."""
    rows = [row for row in (*data.train.rows, *data.validation.rows) if data.samples[row].token_ends is not None]
    samples = [data.samples[row] for row in rows]
    labels, spans = [int(each.label == 1) for each in samples], [each.spans for each in samples]
    checker, unseen = fit_checker(list(data.readings(rows)), labels, spans, [data.groups[row] for row in rows], seed)
    policy = _blank(data)
    verifier = replace(verifier, checker=checker, across=None, policy=policy)
    if data.weak:
        return verifier
    scores = {row: each.score for row, each in zip(rows, unseen, strict=True)}
    validation = [
        checked_episode(each, Candidate("", scores.get(each.rows[0]), 0, 0)) for each in data.questions.validation
    ]
    calibration = episodes_of(data.questions.calibration, data, verifier, greedy=False)
    return replace(verifier, guarantee=guarantee_of(policy, validation, calibration, data))


def _calibrated(
    verifier: Verifier, data: LabelledStates, seed: int, budget: float | None, policy: Policy | None = None
) -> Verifier:
    questions, blank = data.questions, _blank(data)
    verifier = replace(verifier, policy=blank, guarantee=None)
    validation = episodes_of(questions.validation, data, verifier, blank.greedy)
    if not (policy and policy.greedy == blank.greedy):
        policy = fit_policy(blank, validation, seed, budget)
        if verifier.running and policy.n > 1:
            policy = pruned_if_it_pays(policy, validation, verifier.running.every)
    if data.weak:
        return replace(verifier, policy=policy)
    calibration = episodes_of(questions.calibration, data, verifier, blank.greedy)
    return replace(verifier, policy=policy, guarantee=guarantee_of(policy, validation, calibration, data))


def _blank(data: LabelledStates) -> Policy:
    """Agreement cannot show whether a second answer is better than the first, so with no labels there is only one."""
    assert data.recipe
    samples = data.mode == "answer" and data.recipe.sampling_temperature and not data.weak
    return Policy(n=data.recipe.n if samples else 1, greedy=all(each.greedy for each in data.asked))


def _promise(data: LabelledStates) -> Head | None:
    splits = data.questions.train, data.questions.validation
    train, held = (np.array([any(one.label for one in each.answers) for each in split], float) for split in splits)
    if not (data.has_prompts and np.ptp(train) and np.ptp(held)):
        return None
    return tuned_head(prompt_states(splits[0], data), train, prompt_states(splits[1], data), held)[0]
