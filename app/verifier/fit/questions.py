"""The questions of some stores, each with its answers in the order that a server would meet them."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ...grading.declining import declines
from ...store.sample import Sample
from ..recipe import Recipe

NEVER_CERTIFY = ("made", "feedback")
_AGREEMENTS = (0.5, 0.01, 1.0)  # that make an answer count as right; the first that leaves both classes is taken
_RAREST_CLASS = 0.1


@dataclass(frozen=True)
class Asked:
    key: str  # near copies share it
    group: str  # questions of one group are not independent
    rows: list[int]  # as `AnsweredStates.states_at` counts them
    answers: list[Sample]
    greedy: tuple[int, Sample] | None  # its row, and the answer

    @property
    def all_answers(self) -> list[Sample]:
        return [*self.answers, *([self.greedy[1]] if self.greedy and self.greedy[0] not in self.rows else [])]

    @property
    def is_judged(self) -> bool:
        """Whether its labels can certify. Those that someone chose to give are no random sample, and cannot."""
        finished = [each for each in self.all_answers if not each.hit_cap]
        if any(each.label_source in NEVER_CERTIFY for each in finished):
            return False
        if self.answers[0].references is not None:
            return True
        graded = any((each.label is not None or each.label_source) and not each.corrected for each in finished)
        return graded or all(each.label is not None for each in finished)


class QuestionSplits(NamedTuple):
    train: list[Asked]
    validation: list[Asked]
    test: list[Asked]
    calibration: list[Asked]


def find_questions(
    rows: Iterable[tuple[int, Sample]],
    greedy_rows: Iterable[tuple[int, Sample]],
    recipe: Recipe,
    keys: Sequence[str],
    groups: Sequence[str],
) -> list[Asked]:
    """Those of one store that the model answered itself. `keys` and `groups` are by row."""
    greedy: dict[tuple[str, str], deque[tuple[int, Sample]]] = defaultdict(deque)
    for row, sample in greedy_rows:
        greedy[_identity(sample)].append((row, sample))
    questions = []
    for identity, run in groupby((each for each in rows if each[1].generated), lambda each: _identity(each[1])):
        drawn = list(run)[: recipe.n]  # the same question again, next to it, is a copy
        if len(drawn) == recipe.n:
            waiting, at = greedy[identity], drawn[0][0]
            first = (waiting.popleft() if waiting else None) if recipe.sampling_temperature else drawn[0]
            questions.append(Asked(keys[at], groups[at], [row for row, _ in drawn], [one for _, one in drawn], first))
    return questions


def one_copy_each(questions: Iterable[Asked], seed: int) -> list[Asked]:
    """In an order, and by a choice, that depend on neither their order nor their labels."""

    def place(each: Asked) -> tuple[str, bytes]:
        first = each.answers[0]
        return each.key, hashlib.sha256(f"{seed} {first.question_key}".encode()).digest()

    return [next(copies) for _, copies in groupby(sorted(questions, key=place), lambda each: each.key)]


def label_by_agreement(questions: Iterable[Asked]) -> None:
    """Gives each answer with no label a made one: right, if enough of its question's other answers say the same."""
    shares: list[tuple[Sample, float]] = []
    for answers in (each.all_answers for each in questions):
        votes = Counter(vote_of(each) for each in answers if not each.hit_cap)
        shares += [
            (each, 0 if declines(each.answer) else (votes[vote_of(each)] - 1) / (len(answers) - 1))
            for each in answers
            if lacks_label(each) and len(answers) > 1
        ]

    def is_balanced(least: float) -> bool:
        right = sum(share >= least for _, share in shares)
        return min(right, len(shares) - right) >= _RAREST_CLASS * len(shares)

    enough = next(filter(is_balanced, _AGREEMENTS), _AGREEMENTS[0])
    for sample, share in shares:
        sample.label, sample.label_source = 1 if share >= enough else 0, "made"


def vote_of(answer: Sample) -> str:
    return answer.vote or answer.answer


def lacks_label(answer: Sample) -> bool:
    return answer.label is None and not answer.hit_cap


def _identity(sample: Sample) -> tuple[str, str]:
    return sample.group, sample.question_key
