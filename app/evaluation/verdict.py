"""What a training report comes to, in sentences: a verdict, the next step, and whatever limits the verifier's use."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..store.sample import Sample
from ..store.states import StateStore
from .answer_mode import OWN, Answering, Level
from .levels import Served
from .metrics import Figure
from .report import VerifierReport

USUAL_LEVEL = 0.8
_USEFUL_LEVEL, _USEFUL_COVERAGE = 0.5, 0.05
_FEW_GROUPS, _ENOUGH_TO_CALIBRATE, _MANY_CUT_OFF = 30, 500, 0.2


def concluded(report: VerifierReport, is_weak: bool) -> VerifierReport:
    if is_weak:
        return _without_labels(report)
    verdict = _of_decisions(report, report.answering) if report.answering else _of_scores(report)
    return replace(report, verdict=verdict, next_step=_next_step(report), findings=list(_findings(report)))


def right_means(samples: Sequence[Sample], stores: Sequence[StateStore]) -> str:
    """Whose "right" the figures and the promise are about."""
    settings = stores[0].manifest.settings
    teacher, function = settings.get("references_from"), settings.get("grading_function")
    against = f"{teacher}'s answer" if teacher else "a reference"
    rule = f"the function {function}" if function else f"the grading `{settings.get('grading', 'contains')}`"
    meanings = {
        "rule": f"agrees with {against} by {rule}",
        "model": f"agrees with {against} by {rule}",
        "judge": f"was accepted by the judge {settings.get('judge')}" + (f", given {against}" if teacher else ""),
        "person": "was marked right by a person",
    }
    sources = (
        each.label_source or ("" if each.references is None else "rule") for each in samples if each.label is not None
    )
    counts = Counter(meanings.get(source, "is labelled right in the dataset") for source in sources)
    return f"Here, an answer is right if it {', or '.join(each for each, _ in counts.most_common())}." if counts else ""


def shortfall(accuracy: float, served: Served) -> str:
    if not served.right or served.right.value >= accuracy:
        return ""
    margin = "by more than" if served.state == "broken" else "but within"
    return f": fewer than promised, {margin} the noise of this test ({served.right.low:.0%} to {served.right.high:.0%})"


def _without_labels(report: VerifierReport) -> VerifierReport:
    source = "made examples" if report.verifier["mode"] == "check" else "agreement between samples"
    verdict = f"Too few answers had labels, so the verifier learned from {source}. It offers no level yet."
    pool = f"its {len(report.held_out)} held-out questions and " if report.held_out else ""
    step = (
        f"Certify a level with at most 200 labels: `lasttoken review {report.name} --accuracy {USUAL_LEVEL:g}`, or the "
        f"console's Review. It draws from {pool}what a server with --record asks of it."
    )
    return replace(report, verdict=verdict, next_step=step, findings=list(_of_the_data(report)))


def _of_scores(report: VerifierReport) -> str:
    if not (report.test and report.test.auroc):
        return "The test split lacks right or wrong answers, so nothing could be measured."
    rivals = [
        (each.auroc.value, name, each.lead) for name, each in report.baselines.items() if each.auroc and each.lead
    ]
    if not rivals:
        return f"At telling right from wrong, the verifier has an AUROC of {report.test.auroc.value:.3f}."
    auroc, name, lead = max(rivals, key=lambda each: each[0])
    return (
        f"At telling right from wrong, the verifier {_standing(lead)} the strongest baseline, {name}: "
        f"AUROC {report.test.auroc.value:.3f} against {auroc:.3f}."
    )


def _of_decisions(report: VerifierReport, answering: Answering) -> str:
    is_check, confidence = report.verifier["mode"] == "check", answering.confidence
    sentences = [] if is_check else [_of_accuracy(answering)]
    rivals = (each.auroc for name, each in confidence.items() if name != OWN and each.auroc)
    own, rival = confidence[OWN].auroc, max(rivals, key=lambda each: each.value, default=None)
    if own and rival:
        whose = "Check mode's" if is_check else "Its"
        sentences.append(
            f"{whose} confidence tells right from wrong with an AUROC of "
            f"{own.value:.3f}, against {rival.value:.3f} for logprobs."
        )
    return " ".join(
        filter(None, [*sentences, _promise(answering, "accept" if is_check else "answer"), report.right_means])
    )


def _of_accuracy(answering: Answering) -> str:
    picks, own = answering.picks, answering.picks[OWN]
    name, called = ("greedy", "the greedy answer") if "greedy" in picks else ("majority_vote", "majority vote")
    if name == "greedy" and (count := answering.unlabelled["greedy"]):
        return (
            f"Answer mode cannot be compared with the greedy answer, which has no label for {count} of "
            f"{answering.questions} test questions: label the answers in the store's folder greedy too. Counting "
            f"those as wrong, it is right on {own.accuracy.value:.0%}."
        )
    if answering.n == 1 or not (lead := picks[name].lead):
        return (
            f"Answer mode draws one answer, right on {own.accuracy.value:.0%} of {answering.questions} test questions."
        )
    return (
        f"Answer mode {_standing(lead)} {called}: right on {own.accuracy.value:.0%} of {answering.questions} test "
        f"questions against {picks[name].accuracy.value:.0%}, for {own.samples:.1f} samples a question."
    )


def _promise(answering: Answering, verb: str) -> str:
    level = _headline(answering)
    if not (level and (own := level.answer_mode) and own.right):
        best = answering.best_accuracy[OWN]
        few = f", and {verb}s under {_USEFUL_COVERAGE:.0%} of the test questions" if best >= _USEFUL_LEVEL else ""
        return f"No useful level is on offer{f': its calibration supports at most {best:g}{few}' if best else ''}."
    without = "cannot promise that"
    if rival := level.logprob_policy:
        without = f"{verb} {rival.coverage.value:.0%}" + (
            f", with {rival.right.value:.0%} right" if rival.right else ""
        )
    unanswerable = ""
    if own.unanswerable:
        unanswerable = f" It {verb}s {own.unanswerable.value:.0%} of the {answering.unanswerable} that have no answer."
    return (
        f"Asked for {100 * level.accuracy:g}% accuracy, it {verb}s {own.coverage.value:.0%} of the test questions, and "
        f"{own.right.value:.0%} of those answers are right{shortfall(level.accuracy, own)}.{unanswerable} "
        f"Logprobs alone {without}."
    )


def _headline(answering: Answering) -> Level | None:
    useful = [
        each
        for each in answering.levels
        if each.accuracy >= _USEFUL_LEVEL and each.answer_mode and each.answer_mode.coverage.value >= _USEFUL_COVERAGE
    ]
    return min(useful, key=lambda each: abs(each.accuracy - USUAL_LEVEL), default=None)


def _next_step(report: VerifierReport) -> str:
    answering, data = report.answering, report.data
    level = answering and _headline(answering)
    if level and level.answer_mode and level.answer_mode.state == "broken":
        return "Do not rely on it yet: collect more questions, train again, and see whether the level holds then."
    if level:
        asked = json.dumps({"mode": report.verifier["mode"], "verifier": report.name, "accuracy": level.accuracy})
        return f"Send {asked} as a request's parameters. With serve --record, `lasttoken review` audits the promise."
    if data.cut_off > _MANY_CUT_OFF * data.samples:
        return "Collect again with a higher max_new_tokens, or a prompt that asks for shorter answers."
    if answering and data.splits.get("calibration", data.splits["test"]).groups < _ENOUGH_TO_CALIBRATE:
        return "Collect more questions, in more groups if they have any, and train again. About 2,500 calibrate well."
    if answering:
        return "More questions are unlikely to help: try a stronger model, or give it passages with the answers."
    if report.test and report.test.auroc and report.test.auroc.low <= 0.5:
        return "It is not clearly better than chance: collect more rows, with middle layers too, and train again."
    return f'Add "verifier": "{report.name}" to a request for its scores. evaluate-verifier tries it on other data.'


def _findings(report: VerifierReport) -> Iterator[str]:
    """Every comparison that the verifier did not clearly win, and whatever limits its use."""
    answering = report.answering
    leads: dict[str, Figure | None] = {}
    if answering:
        leads |= {f"{name} on the served confidence's AUROC": each.lead for name, each in answering.confidence.items()}
        rivals = [name for name in answering.picks if name not in ("best_of_n", "weighted_vote") and answering.n > 1]
        leads |= {f"{name} in answer mode": answering.picks[name].lead for name in rivals}
        # These spend more, or see only part of the blend, so that a tie with them is no news.
        others = {f"{name} in answer mode": each.lead for name, each in answering.picks.items()}
        others |= {f"{name} on the AUROC of its state alone": each.lead for name, each in report.baselines.items()}
        leads |= {name: lead for name, lead in others.items() if lead and lead.high < 0}
    else:  # the score alone is what a request gets
        leads |= {f"{name} on AUROC": each.lead for name, each in report.baselines.items()}
    if best := report.best_of_n:
        rivals = [name for name in best.picks if name not in ("weighted_vote", "oracle")]
        leads |= {f"{name} on best-of-{best.n} accuracy": best.picks[name].lead for name in rivals}
    for rival, lead in leads.items():
        if lead and lead.low <= 0:
            outcome = "loses to" if lead.value < 0 else "leads" if lead.value > 0 else "ties with"
            margin = "" if lead.high < 0 else ", within noise"
            yield f"The verifier {outcome} {rival}{margin}: {lead.value:+.3f} ({lead.low:+.3f} to {lead.high:+.3f})."
    if (groups := report.data.splits["test"].groups) < _FEW_GROUPS:
        yield f"The test split has only {groups} groups, so its figures and intervals are rough."
    for level in answering.levels if answering else ():
        if (own := level.answer_mode) and own.right and (short := shortfall(level.accuracy, own)):
            yield f"At accuracy {level.accuracy:g}, {own.right.value:.1%} of the test answers were right{short}."
    if answering and (count := answering.unlabelled["sampled"]):
        yield f"Answers to test questions with no label: {count}. Answer mode's figures count them as wrong."
    if answering and report.verifier["mode"] == "answer" and "greedy" not in answering.picks:
        yield "The store has no greedy answers, so answer mode only samples. Resuming its collect adds them."
    yield from _of_the_data(report)


def _of_the_data(report: VerifierReport) -> Iterator[str]:
    if (data := report.data).cut_off > _MANY_CUT_OFF * data.samples:
        yield f"{data.cut_off} of {data.samples} answers were cut off. A higher max_new_tokens would let them finish."
    if not report.verifier["recipe"]:
        yield "The stores were not written by collect, so the verifier has no recipe, and no answer mode."


def _standing(lead: Figure) -> str:
    return "beats" if lead.low > 0 else "is worse than" if lead.high < 0 else "is not clearly better than"
