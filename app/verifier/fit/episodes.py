"""Stored answers as the candidates that a server would have made of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...answer.arrays import Array
from ...answer.candidate import Candidate
from ...answer.replay import Episode
from ..verifier import Verifier
from .answered import AnsweredStates
from .questions import Asked

if TYPE_CHECKING:
    from .tokens import TokenStates

_QUESTIONS_AT_ONCE = 256


def episodes_of(questions: Sequence[Asked], data: AnsweredStates, verifier: Verifier, greedy: bool) -> list[Episode]:
    """An answer with no label counts as wrong."""
    if verifier.checker:
        readings = data.readings([each.rows[0] for each in questions])
        return [
            checked_episode(asked, verifier.checked(each)[0]) for asked, each in zip(questions, readings, strict=True)
        ]
    tokens = None
    if verifier.running:
        from .tokens import TokenStates  # it needs torch

        tokens = TokenStates(data)
    starts = range(0, len(questions), _QUESTIONS_AT_ONCE)
    parts = (_episodes(questions[at : at + _QUESTIONS_AT_ONCE], data, verifier, greedy, tokens) for at in starts)
    return [episode for part in parts for episode in part]


def checked_episode(asked: Asked, candidate: Candidate) -> Episode:
    return Episode([candidate], [asked.answers[0].label == 1], asked.group)


def prompt_states(questions: Sequence[Asked], data: AnsweredStates) -> Array:
    return data.states_at("prompt", np.array([each.rows[0] for each in questions], int))


def _episodes(
    questions: Sequence[Asked], data: AnsweredStates, verifier: Verifier, greedy: bool, tokens: "TokenStates | None"
) -> list[Episode]:
    drawn = [
        [*([each.greedy] if greedy and each.greedy else []), *zip(each.rows, each.answers, strict=True)]
        for each in questions
    ]
    rows = np.array([row for answers in drawn for row, _ in answers], int)
    states = {layer: data.states_at(layer, rows) for layer in verifier.layers}
    traces = tokens.traces(verifier, rows) if tokens else []
    scores = [each.scores[-1] for each in traces] if tokens else verifier.score(states[verifier.layer])
    prompts = prompt_states(questions, data) if verifier.promise else [None] * len(questions)
    episodes, start = [], 0
    for asked, answers, prompt in zip(questions, drawn, prompts, strict=True):
        question = asked.answers[0].asked
        candidates: list[Candidate] = []
        for at, (_, sample) in enumerate(answers, start):
            candidates.append(
                verifier.candidate(
                    question,
                    candidates,
                    text=sample.answer,
                    score=None if sample.hit_cap else float(scores[at]),
                    logprob=(sample.mean_logprob or 0) * sample.n_tokens,
                    tokens=sample.n_tokens,
                    states={layer: each[at] for layer, each in states.items()},
                    prompt_state=prompt,
                )
            )
        right = [sample.label == 1 for _, sample in answers]
        episodes.append(Episode(candidates, right, asked.group, traces[start : start + len(answers)]))
        start += len(answers)
    return episodes
