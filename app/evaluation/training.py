"""The one look at the test split: a verifier beside its baselines."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from ..answer.replay import replay
from ..verifier.fit.dataset import LabelledStates, Split
from ..verifier.fit.episodes import episodes_of
from ..verifier.fit.questions import Asked, lacks_label
from ..verifier.fit.running import Contest
from ..verifier.fit.selection import Selection
from ..verifier.fit.tokens import scores_at
from ..verifier.verifier import Verifier
from .answer_mode import answering
from .baselines import baseline_scores
from .best_of_n import best_of_n
from .held_out import HeldOut
from .metrics import has_both
from .ratings import Rater, behind
from .report import Counts, Data, VerifierReport
from .token_report import tokens_of
from .verdict import concluded, right_means

_ROC_POINTS = np.linspace(0, 1, 101)


def evaluate(
    name: str, data: LabelledStates, selection: Selection | None, verifier: Verifier, contest: Contest | None, seed: int
) -> VerifierReport:
    """`selection` is None for a verifier that was only calibrated again."""
    runs = {each.name: each.run for each in (selection.candidates if selection else ()) if each.run}
    runs |= contest.runs if contest else {}
    served = [*([selection.chosen.name] if selection else []), *([contest.final, contest.running] if contest else [])]
    by_tokens = contest if verifier.running and verifier.running.decides else None
    judged = [one for each in data.questions.calibration + data.questions.test for one in each.all_answers]
    report = VerifierReport(
        name=name,
        right_means="" if data.weak else right_means(judged or data.test.samples, data.stores),
        verifier={
            **data.origin.model_dump(),
            "layer": verifier.layer,
            "head": by_tokens.final if by_tokens else selection and selection.chosen.name,
            "served_heads": list(dict.fromkeys(served)),
            **{key: verifier.describe()[key] for key in ("mode", "recipe", "accuracies")},
        },
        data=_describe(data),
        answering=answering(data, verifier, seed),
        test=None,
        best_of_n=None,
        validation=_choices(selection, by_tokens) if selection else None,
        training=runs,
        alerts=[f"{head}, {alert}" for head, run in runs.items() if head in served for alert in run["alerts"]],
        held_out=_held_out(data, verifier) if data.weak else [],
    )
    for offer in report.verifier["accuracies"]:
        offer["coverage"] = report.coverages.get(f"{offer['accuracy']:g}", offer["coverage"])
    if not data.weak and has_both(data.test.labels):
        report = _with_scores(report, data, selection, verifier, contest, seed)
    return concluded(report, is_weak=data.weak)


def _with_scores(
    report: VerifierReport,
    data: LabelledStates,
    selection: Selection | None,
    verifier: Verifier,
    contest: Contest | None,
    seed: int,
) -> VerifierReport:
    test, scores = data.test, scores_at(verifier, data, data.test.rows)
    rater = Rater(test.labels, test.questions, test.groups, seed)
    flags = verifier.unfamiliar(data.states(verifier.layer, test))
    own = replace(rater.rate_chances(scores), unfamiliar=None if flags is None else float(flags.mean()))
    rivals = baseline_scores(data, selection, seed) if selection else {}
    rankers = {"verifier": scores} | {name: runs[0] for name, runs in rivals.items() if len(runs) == 1}
    picking = {name: each for name, each in rankers.items() if name in ("verifier", "mean_logprob")}
    return replace(
        report,
        test=own,
        baselines={name: behind(own, rater.rate(*runs)) for name, runs in rivals.items()},
        best_of_n=best_of_n(rater, [each.vote or each.text for each in test.samples], picking),
        tokens=tokens_of(data, verifier, contest, rater, own, seed) if contest else None,
        roc={
            name: np.interp(_ROC_POINTS, *roc_curve(test.labels, each)[:2]).round(4).tolist()
            for name, each in rankers.items()
        },
    )


def _choices(selection: Selection, by_tokens: Contest | None) -> dict[str, Any]:
    return {
        "auroc": by_tokens.heads[by_tokens.final]["auroc"] if by_tokens else selection.chosen.auroc,
        "layers": [{"layer": layer, "auroc": auroc} for layer, auroc in selection.layer_aurocs.items()],
        "heads": {each.name: {"layer": each.layer, "auroc": each.auroc} for each in selection.candidates},
    }


def _held_out(data: LabelledStates, verifier: Verifier) -> list[HeldOut]:
    """One question of each group, as a review's test needs them independent. A made answer is no real one."""
    real = [
        each
        for each in data.questions.calibration + data.questions.test
        if data.mode == "answer" or each.answers[0].label_source not in ("made", "feedback")
    ]
    shuffled = (real[at] for at in np.random.default_rng(0).permutation(len(real)))
    questions = list({each.group: each for each in shuffled}.values())
    if not (questions and verifier.policy):
        return []
    episodes = episodes_of(questions, data, verifier, verifier.policy.greedy)
    outcomes = replay(verifier.policy, episodes)
    assert outcomes.leader is not None
    return [
        HeldOut(
            item=asked.answers[0].item,
            question=asked.answers[0].asked,
            answer=episode.candidates[leader].text,
            confidence=confidence,
        )
        for asked, episode, leader, confidence in zip(
            questions, episodes, outcomes.leader, outcomes.confidence, strict=True
        )
    ]


def _describe(data: LabelledStates) -> Data:
    def counts(split: Split | None, asked: Sequence[Asked]) -> Counts:
        """A held-out split is counted as its bounds count it: with the questions whose answers were all cut off."""
        samples = split.samples if split else [one for each in asked for one in each.answers if one.label is not None]
        right = None if data.weak else sum(each.label == 1 for each in samples)
        if split and (split is data.train or not asked):
            return Counts(len(set(split.groups)), len(set(split.questions)), len(samples), right)
        return Counts(len({each.group for each in asked}), len(asked), len(samples), right)

    questions = data.questions
    splits = {name: counts(getattr(data, name), getattr(questions, name)) for name in ("train", "validation", "test")}
    return Data(
        samples=len(data.samples),
        cut_off=sum(sample.hit_cap for sample in data.samples),
        unlabelled=sum(
            lacks_label(each) or (each.generated is True and each.label_source == "made") for each in data.samples
        ),
        splits=splits | ({"calibration": counts(None, questions.calibration)} if questions.calibration else {}),
        calibration_questions=len(questions.calibration),
        stores=[{"name": store.path.name, "settings": store.manifest.settings} for store in data.stores],
    )
