"""Runs a policy on stored answers, which needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...verifiers.policy import Candidate, Policy, Standing, vote
from ...verifiers.verifier import Verifier
from .dataset import LabelledStates
from .metrics import Array
from .questions import Question

NEVER = -1.0  # the confidence of a question that no threshold answers


@dataclass(frozen=True)
class Episode:
    """A question's answers as a server would meet them: the greedy one first, if there is one."""

    candidates: list[Candidate]
    right: list[bool]
    promise: float = 0

    def standings(self, n: int) -> list[Standing]:
        return [vote(self.candidates[:drawn], self.promise) for drawn in range(1, min(n, len(self.right)) + 1)]

    def taking(self, order: Sequence[int]) -> Self:
        return replace(self, candidates=[self.candidates[at] for at in order], right=[self.right[at] for at in order])


@dataclass(frozen=True)
class Outcomes:
    """A value per question."""

    right: Array
    confidence: Array
    samples: Array
    tokens: Array


def episodes_of(questions: Sequence[Question], data: LabelledStates, verifier: Verifier, greedy: bool) -> list[Episode]:
    drawn = [
        [*([each.greedy] if greedy and each.greedy else []), *zip(each.rows, each.answers, strict=True)]
        for each in questions
    ]
    states = data.states_at(verifier.layer, np.array([row for answers in drawn for row, _ in answers], int))
    flags = verifier.unfamiliar(states)
    assert flags is not None and data.recipe
    readings = zip(verifier.score(states).tolist(), flags.tolist(), strict=True)
    head = verifier.promise
    promises = head.logits(prompt_states(questions, data)) if head else np.zeros(len(questions))
    episodes = []
    for answers, promise in zip(drawn, promises.tolist(), strict=True):
        candidates = [
            Candidate(
                data.recipe.form(sample.text),
                None if sample.hit_cap else score,
                (sample.mean_logprob or 0) * sample.n_tokens,
                sample.n_tokens,
                unfamiliar,
            )
            for (_, sample), (score, unfamiliar) in zip(answers, readings, strict=False)
        ]
        episodes.append(Episode(candidates, [sample.label == 1 for _, sample in answers], promise))
    return episodes


def prompt_states(questions: Sequence[Question], data: LabelledStates) -> Array:
    return data.states_at("prompt", np.array([each.rows[0] for each in questions], int))


def replay(policy: Policy, episodes: Sequence[Episode]) -> Outcomes:
    rows = []
    for episode in episodes:
        standings = (vote(episode.candidates[:drawn], episode.promise) for drawn in range(1, policy.n + 1))
        end = next(filter(policy.is_done, standings))
        confidence = policy.confidence(end)
        if confidence is None or episode.candidates[end.leader].unfamiliar:
            confidence = NEVER
        tokens = sum(each.tokens for each in episode.candidates[: end.drawn])
        rows.append((episode.right[end.leader], confidence, end.drawn, tokens))
    return Outcomes(*np.array(rows, float).reshape(-1, 4).T)
