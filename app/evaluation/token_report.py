"""The running head and its pruning on the test split."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..answer.horizon import Trace, best_of
from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.running import Contest
from ..verifier.fit.tokens import TokenStates, scores_at
from ..verifier.heads import Head
from ..verifier.verifier import Verifier
from .metrics import Bootstrap, auroc, auroc_of, calibration_error_of, with_interval

_FEWEST_ANSWERS = 20


def add_tokens(report: dict[str, Any], data: LabelledStates, verifier: Verifier, contest: Contest, seed: int) -> None:
    assert verifier.running and isinstance(verifier.head, Head)
    tokens = TokenStates(data)
    test, bootstrap = data.test, Bootstrap(data.test.groups, seed)
    own, last = (
        bootstrap.measure(auroc_of(scores, test.labels))
        for scores in (scores_at(verifier, data, test.rows), verifier.head.logits(data.states(verifier.layer, test)))
    )
    if verifier.running.decides:
        report["verifier"]["head"] = contest.final
        report["validation"]["auroc"] = contest.heads[contest.final]["auroc"]
    report["training"] |= contest.runs
    report["alerts"] += [f"{name}, {alert}" for name, run in contest.runs.items() for alert in run["alerts"]]
    report["tokens"] = {
        "final": contest.final,
        "running": contest.running,
        "layers": verifier.running.layers,
        "validation": {"heads": contest.heads, "prefix_losses": contest.losses},
        "last_token": with_interval("auroc", last) | with_interval("lead", own - last),
        "by_length": _by_length(tokens.traces(verifier, test.rows)),
        "pruning": _pruning(verifier, tokens.by_question(verifier, test, data.questions.test), seed),
    }


def _by_length(traces: Sequence[Trace]) -> list[dict[str, float]]:
    """Among the answers that go on past each length."""
    figures = []
    first = max(int(each.counts[0]) for each in traces)
    for length in (first * 2**power for power in range(max(each.length for each in traces).bit_length())):
        going = [each for each in traces if each.length > length]
        scores, labels = np.array([each.score_at(length) for each in going]), np.array([each.right for each in going])
        if len(going) >= _FEWEST_ANSWERS and np.ptp(labels := labels.astype(float)):
            ece = calibration_error_of(scores, labels)(np.ones(len(going)))
            figures.append({"length": length, "answers": len(going), "auroc": auroc(scores, labels), "ece": ece})
    return figures


def _pruning(verifier: Verifier, questions: list[list[Trace]], seed: int) -> dict[str, Any] | None:
    assert verifier.pruning
    if max(map(len, questions)) == 1:
        return None
    (right, tokens), (pruned_right, pruned_tokens) = (best_of(rule, questions) for rule in (None, verifier.pruning))
    change = Bootstrap(np.arange(len(questions)), seed).measure(lambda w: np.average(pruned_right - right, weights=w))
    return {
        "horizon": verifier.pruning.horizon,
        "unpruned_accuracy": float(right.mean()),
        **with_interval("change", change),
        "token_share": float(pruned_tokens.sum() / tokens.sum()),
    }
