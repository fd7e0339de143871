"""The running head and its pruning on the test split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..answer.horizon import Trace, best_of
from ..training.guardrails import tally
from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.ranking import auroc
from ..verifier.heads import Head
from ..verifier.verifier import Verifier
from .levels import FEW_ANSWERS
from .metrics import Bootstrap, Figure, has_both, share_of
from .ratings import Rater, Rating, behind

if TYPE_CHECKING:
    from ..verifier.fit.running import Contest


@dataclass(frozen=True)
class AtLength:
    """Among the answers that go on past it."""

    length: int
    answers: int
    auroc: float
    ece: float


@dataclass(frozen=True)
class Pruned:
    horizon: int
    unpruned_accuracy: float
    change: Figure
    token_share: float


@dataclass(frozen=True)
class TokenFigures:
    final: str
    running: str
    layers: list[int]
    validation: dict[str, Any]
    last_token: Rating
    by_length: list[AtLength]
    pruning: Pruned | None


def tokens_of(
    data: LabelledStates, verifier: Verifier, contest: "Contest", rater: Rater, own: Rating, seed: int
) -> TokenFigures:
    assert verifier.running and isinstance(verifier.head, Head)
    from ..verifier.fit.tokens import TokenStates  # it needs torch, which evaluate-verifier does not

    tokens, test = TokenStates(data), data.test
    return TokenFigures(
        contest.final,
        contest.running,
        verifier.running.layers,
        {"heads": contest.heads, "prefix_losses": contest.losses},
        behind(own, rater.rate(verifier.head.logits(data.states(verifier.layer, test)))),
        _by_length(tokens.traces(verifier, test.rows)),
        _pruning(verifier, tokens.by_question(verifier, test, data.questions.test), seed),
    )


def _by_length(traces: Sequence[Trace]) -> list[AtLength]:
    figures = []
    first = max(int(each.counts[0]) for each in traces)
    for length in (first * 2**power for power in range(max(each.length for each in traces).bit_length())):
        going = [each for each in traces if each.length > length]
        scores, labels = np.array([(each.score_at(length), each.right) for each in going], float).reshape(-1, 2).T
        if len(going) >= FEW_ANSWERS and has_both(labels):
            _, promised, delivered = tally(scores, labels)
            error = float(np.abs(promised - delivered).sum() / len(going))
            figures.append(AtLength(length, len(going), auroc(scores, labels), error))
    return figures


def _pruning(verifier: Verifier, questions: list[list[Trace]], seed: int) -> Pruned | None:
    assert verifier.pruning
    if max(map(len, questions)) == 1:
        return None
    (right, tokens), (pruned_right, pruned_tokens) = (best_of(rule, questions) for rule in (None, verifier.pruning))
    change = Figure.of(Bootstrap(np.arange(len(questions)), seed).measure(share_of(pruned_right - right)))
    return Pruned(verifier.pruning.horizon, float(right.mean()), change, float(pruned_tokens.sum() / tokens.sum()))
