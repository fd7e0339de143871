"""What a report comes to, in sentences."""

from typing import Any

from .answer_mode import OWN, RIVAL

Report = dict[str, Any]
_FEW_GROUPS = 30
_USUAL_LEVEL = 0.8


def verdict(report: Report) -> str:
    if not (answering := report["answering"]):
        return _of_scores(report)
    picks = answering["picks"]
    name, called = ("greedy", "the greedy answer") if "greedy" in picks else ("majority_vote", "majority vote")
    own, rival = picks[OWN], picks[name]
    if name == "greedy" and (count := answering["unlabelled"]["greedy"]):
        return (
            f"Answer mode cannot be compared with the greedy answer, which has no label for {count} of "
            f"{answering['questions']} test questions: label the answers in the store's folder greedy too. Counting "
            f"those as wrong, it is right on {own['accuracy']:.0%}. {_promise(answering)}"
        )
    return (
        f"Answer mode {_standing(rival)} {called}: right on {own['accuracy']:.0%} of {answering['questions']} test "
        f"questions against {rival['accuracy']:.0%}, for {own['samples']:.1f} samples a question. {_promise(answering)}"
    )


def findings(report: Report) -> list[str]:
    """Every comparison that the verifier did not clearly win, and whatever limits its use."""
    found = []
    comparisons = [(f"{name} on AUROC", figures) for name, figures in report["baselines"].items()]
    if best := report["best_of_n"]:
        others = [name for name in best["picks"] if name not in ("verifier", "weighted_vote", "oracle")]
        comparisons += [(f"{name} on best-of-{best['n']} accuracy", best["picks"][name]) for name in others]
    if answering := report["answering"]:
        others = [name for name in answering["picks"] if name not in (OWN, "best_of_n")]
        comparisons += [(f"{name} in answer mode", answering["picks"][name]) for name in others]
    for rival, figures in comparisons:
        lead, (low, high) = figures["lead"], figures["lead_interval"]
        if low <= 0:
            outcome = "loses to" if lead < 0 else "leads" if lead > 0 else "ties with"
            margin = "" if high < 0 else ", within noise"
            found.append(f"The verifier {outcome} {rival}{margin}: {lead:+.3f} ({low:+.3f} to {high:+.3f}).")
    if (groups := report["data"]["splits"]["test"]["groups"]) < _FEW_GROUPS:
        found.append(f"The test split has only {groups} groups, so its figures and intervals are rough.")
    for level in answering["levels"] if answering else ():
        if short := _shortfall(level):
            right = level[OWN]["right"]
            found.append(f"At accuracy {level['accuracy']:g}, {right:.1%} of the test answers were right{short}.")
    if answering and (count := answering["unlabelled"]["sampled"]):
        found.append(f"Answers to test questions with no label: {count}. Answer mode's figures count them as wrong.")
    if answering and "greedy" not in answering["picks"]:
        found.append("The store has no greedy answers, so answer mode only samples. Resuming its collect adds them.")
    if not report["verifier"]["recipe"]:
        found.append("The stores were not collected with one recipe, so the verifier has none, and no answer mode.")
    return found


def _of_scores(report: Report) -> str:
    name, strongest = max(report["baselines"].items(), key=lambda each: each[1]["auroc"])
    return (
        f"At telling right from wrong, the verifier {_standing(strongest)} the strongest baseline, {name}: "
        f"AUROC {report['test']['auroc']:.3f} against {strongest['auroc']:.3f}."
    )


def _standing(rival: Report) -> str:
    low, high = rival["lead_interval"]
    return "beats" if low > 0 else "is worse than" if high < 0 else "is not clearly better than"


def _shortfall(level: Report) -> str:
    own = level[OWN] or {}
    if own.get("right", 1) >= level["accuracy"]:
        return ""
    low, high = own["right_interval"]
    margin = "by more than" if high < level["accuracy"] else "but within"
    return f": fewer than promised, {margin} the noise of this test ({low:.0%} to {high:.0%})"


def _promise(answering: Report) -> str:
    levels = [each for each in answering["levels"] if "right" in (each[OWN] or {})]
    if not levels:
        return "Its calibration supports no useful accuracy: collect more questions."
    level = min(levels, key=lambda each: abs(each["accuracy"] - _USUAL_LEVEL))
    own, rival = level[OWN], level[RIVAL]
    without = "cannot promise that"
    if rival:
        without = f"answer {rival['coverage']:.0%}" + (f", with {rival['right']:.0%} right" if "right" in rival else "")
    return (
        f"Asked for {level['accuracy']:.0%} accuracy, it answers {own['coverage']:.0%} of them, and {own['right']:.0%} "
        f"of those answers are right{_shortfall(level)}. Logprobs alone {without}."
    )
