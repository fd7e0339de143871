"""Runs a policy on stored answers, which needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from ..evaluation.metrics import Array
from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.horizon import Trace, spent
from ..verifier.fit.tokens import TokenStates
from ..verifier.pruning import NONE_FINISHED, Pruning
from ..verifier.verifier import Verifier
from .policy import Candidate, Policy, Standing, vote
from .questions import Question

NEVER = -1.0  # the confidence of a question that no threshold answers


@dataclass(frozen=True)
class Episode:
    """A question's answers as a server would meet them: the greedy one first, if there is one."""

    candidates: list[Candidate]
    right: list[bool]
    promise: float = 0
    traces: Sequence[Trace] = ()  # from a running head

    def standings(self, n: int) -> list[Standing]:
        return [vote(self.candidates[:drawn], self.promise) for drawn in range(1, min(n, len(self.right)) + 1)]

    def taking(self, order: Sequence[int]) -> Self:
        candidates, right = [self.candidates[at] for at in order], [self.right[at] for at in order]
        traces = [self.traces[at] for at in order] if self.traces else ()
        return replace(self, candidates=candidates, right=right, traces=traces)

    def pruned(self, rule: Pruning) -> Self:
        """Each answer is measured against the best one before it. One that is pruned counts as cut off."""
        candidates, right, best = [], [], NONE_FINISHED
        for candidate, is_right, trace in zip(self.candidates, self.right, self.traces, strict=True):
            if (tokens := spent(rule, [trace], best)[0]) < trace.length:
                candidate, is_right = replace(candidate, score=None, tokens=tokens), False
            best = max(best, NONE_FINISHED if candidate.score is None else candidate.score)
            candidates.append(candidate)
            right.append(is_right)
        return replace(self, candidates=candidates, right=right)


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
    rows = np.array([row for answers in drawn for row, _ in answers], int)
    states = data.states_at(verifier.layer, rows)
    traces = TokenStates(data).traces(verifier, rows) if verifier.running else []
    scores = [float(each.scores[-1]) for each in traces] if verifier.running else verifier.score(states).tolist()
    flags = verifier.unfamiliar(states)
    assert flags is not None and data.recipe
    readings = zip(scores, flags.tolist(), strict=True)
    head = verifier.promise
    promises = head.logits(prompt_states(questions, data)) if head else np.zeros(len(questions))
    episodes, traced = [], iter(traces)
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
        episodes.append(
            Episode(
                candidates, [sample.label == 1 for _, sample in answers], promise, list(islice(traced, len(answers)))
            )
        )
    return episodes


def prompt_states(questions: Sequence[Question], data: LabelledStates) -> Array:
    return data.states_at("prompt", np.array([each.rows[0] for each in questions], int))


def replay(policy: Policy, episodes: Sequence[Episode]) -> Outcomes:
    rows = []
    for episode in (each.pruned(policy.pruning) for each in episodes) if policy.pruning else episodes:
        standings = (vote(episode.candidates[:drawn], episode.promise) for drawn in range(1, policy.n + 1))
        end = next(filter(policy.is_done, standings))
        confidence = policy.confidence(end)
        if confidence is None or episode.candidates[end.leader].unfamiliar:
            confidence = NEVER
        tokens = sum(each.tokens for each in episode.candidates[: end.drawn])
        rows.append((episode.right[end.leader], confidence, end.drawn, tokens))
    return Outcomes(*np.array(rows, float).reshape(-1, 4).T)
