"""A head on each token of a supplied answer, and the verdict on the answer that they add up to."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
import regex

from ..answer.arrays import sigmoid
from .features import Floats, TokenLayout
from .reading import Reading

_BRIDGED_CHARACTERS = 12  # two marked stretches with no more than this between them are one
_SPACED = r"[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}\p{Devanagari}\p{Hangul}\d]"
_INSIDE = regex.compile(
    rf"(?<={_SPACED}\p{{M}}*){_SPACED}|(?<=\u200d)|[\p{{M}}\u200d\p{{Emoji_Modifier}}]|(?<=\p{{RI}})\p{{RI}}"
)


class Marked(TypedDict):
    start: int
    end: int
    score: float  # the mean chance that its tokens are supported


class Checked(NamedTuple):
    score: float  # the chance that the answer is right
    spans: list[Marked]


@dataclass(frozen=True, eq=False)
class Checker:
    """Three linear steps. In each array the last weight is the bias."""

    layers: list[int]
    probes: Floats  # [layers, width + 1]: from a token's state to a number
    tokens: Floats  # from those and `TokenLayout.own`, in their context, to the logit that the token is unsupported
    answers: Floats  # from `pooled` to the logit that the answer is right
    span_risk: float  # tokens above it are marked

    def read(self, reading: Reading) -> Checked:
        layout = TokenLayout(reading)
        probed = [linear(reading.states[layer], probe) for layer, probe in zip(self.layers, self.probes, strict=True)]
        return self.judge(reading, layout, layout.in_context(np.column_stack([*probed, layout.own])))

    def judge(self, reading: Reading, layout: TokenLayout, features: Floats) -> Checked:
        logits = linear(features, self.tokens)
        score = float(sigmoid(linear(pooled(logits, layout), self.answers)))
        return Checked(score, spans_of(reading.answer, layout, sigmoid(logits), self.span_risk))


def linear(values: Any, weights: Floats) -> Floats:
    return np.asarray(values, np.float64) @ weights[:-1] + weights[-1]


def pooled(logits: Floats, layout: TokenLayout) -> list[float]:
    """The worst token, the worst sentence and the doubtful tokens: one bad sentence will do, and so will much doubt."""
    by_sentence = np.bincount(layout.sentence, logits) / np.bincount(layout.sentence)
    return [float(logits.max()), float(by_sentence.max()), float(np.log(sigmoid(logits).sum() + 1e-3))]


def spans_of(answer: str, layout: TokenLayout, risks: Floats, above: float) -> list[Marked]:
    runs: list[list[int]] = []
    for token in np.flatnonzero(risks > above).tolist():
        if runs and layout.bounds[token, 0] - layout.bounds[runs[-1][-1], 1] <= _BRIDGED_CHARACTERS:
            runs[-1].append(token)
        else:
            runs.append([token])
    spans: list[Marked] = []
    for run in runs:
        start, end = _whole_words(answer, int(layout.bounds[run[0], 0]), int(layout.bounds[run[-1], 1]))
        if spans and start < spans[-1]["end"]:
            spans[-1]["end"] = max(end, spans[-1]["end"])
        elif answer[start:end].strip(" \n.,:;"):
            spans.append(Marked(start=start, end=end, score=float(1 - risks[run[0] : run[-1] + 1].mean())))
    return spans


def _whole_words(answer: str, start: int, end: int) -> tuple[int, int]:
    """Without the blanks at its ends, and never through a word, a letter with its accent, or a joined emoji."""
    text = answer[start:end]
    start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    if start >= end:
        return end, end
    while start and _INSIDE.match(answer, start):
        start -= 1
    while end < len(answer) and _INSIDE.match(answer, end):
        end += 1
    return start, end
