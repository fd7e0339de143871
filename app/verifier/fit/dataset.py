"""Labelled states, split for training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidInput
from ...store.sample import Sample
from ...store.states import StateStore
from ..seen import Seen, digests
from .answered import AnsweredStates, Source
from .questions import Asked, QuestionSplits, label_by_agreement, lacks_label, one_copy_each, vote_of
from .splits import split_by_group, split_unseen

FEW_JUDGED = 50  # questions, which could neither choose nor certify anything
ENOUGH_JUDGED = 500  # questions, beside which agreement teaches nothing
HELD_FOR_REVIEW = 0.4


@dataclass(frozen=True)
class Split:
    rows: NDArray[np.int64]  # counted through all the stores
    samples: list[Sample]
    labels: NDArray[np.float32]
    questions: NDArray[np.int64]  # numbered from 0: the answers to one question, among which best-of-n picks
    groups: NDArray[np.int64]  # numbered from 0: what splits and the bootstrap keep whole


class LabelledStates(AnsweredStates):
    """Only one copy of each judged question under the recipe is held out. Any other labelled row can only train.

    It is `weak` where too few were judged: then made labels stand in for real ones, and nothing can be promised.
    With `seen` it is split for calibrating that verifier again. Raises `InvalidInput` for stores that will not do.
    """

    def __init__(
        self,
        stores: Sequence[StateStore],
        val_split: float,
        test_split: float,
        seed: int,
        calibration_split: float = 0,
        seen: Seen | None = None,
    ) -> None:
        super().__init__(stores)
        held = self._judged()
        others = len(self.asked) - len(held)
        self.weak = len(held) < min(FEW_JUDGED, others)
        if self.mode == "answer" and others and len(held) < ENOUGH_JUDGED:
            self._label_the_rest(held)
        if self.weak:
            held, calibration_split = self.asked, max(calibration_split, HELD_FOR_REVIEW - test_split)
        held = one_copy_each(held, seed)

        labels = np.array([sample.label for sample in self.samples], dtype=np.float32)
        rows = np.array([row for each in held for row in each.rows] if self.mode else range(len(labels)), int)
        groups = [self.groups[row] for row in rows]
        if seen:
            parts = split_unseen(groups, *self._among(seen, groups), val_split, test_split, seed)
        else:
            share = calibration_split if self.mode else 0
            parts = split_by_group(groups, labels[rows], val_split, test_split, seed, share)
        part_of = {groups[at]: number for number, part in enumerate(parts) for at in part}
        self.questions = QuestionSplits(*([each for each in held if part_of[each.group] == at] for at in range(4)))
        self._part = np.array([part_of.get(group, 0) for group in self.groups])
        self.train, self.validation, self.test = (
            self._split(part[~np.isnan(labels[part])], labels)
            for part in (np.flatnonzero(self._part == 0), rows[parts[1]], rows[parts[2]])
        )
        self.distinct = self._distinct()
        self.check()

    def states(self, source: Source, split: Split) -> NDArray[np.float32]:
        return self.states_at(source, split.rows)

    def seen(self) -> Seen:
        alike = digests(self.likenesses)
        return Seen(np.unique(alike[self.train.rows]), np.unique(alike[self._part == 1]))

    def _distinct(self) -> Split:
        """What heads are fitted to: train with its greedy answers, and each answer to a question once.

        Half of the samples are repeats, which cost time and weigh on the side of the easy questions.
        """
        greedy = [each.greedy for each in self.questions.train if each.greedy and each.greedy[1].label is not None]
        first: dict[tuple[object, ...], tuple[int, Sample]] = {}
        for row, sample in (*zip(self.train.rows.tolist(), self.train.samples, strict=True), *greedy):
            first.setdefault((sample.group, sample.question_key, sample.text, sample.label), (row, sample))
        rows, samples = zip(*first.values(), strict=True) if first else ((), ())
        questions = _numbered([each.group if each.question is None else each.question_key for each in samples])
        labels = np.array([each.label for each in samples], np.float32)
        return Split(np.array(rows, int), list(samples), labels, questions, _numbered([each.group for each in samples]))

    def _judged(self) -> list[Asked]:
        """A question whose answers were all cut off is one that the model failed, where most others were judged."""
        judged = [each for each in self.asked if each.is_judged]
        finished = [each for each in judged if not all(one.hit_cap for one in each.all_answers)]
        return judged if len(finished) > len(self.asked) - len(judged) else finished

    def _label_the_rest(self, judged: Sequence[Asked]) -> None:
        taken = {each.rows[0] for each in judged}
        rest = [each for each in self.asked if each.rows[0] not in taken]
        if self.weak and len(rest[0].all_answers) < 2:
            raise InvalidInput(
                "The answers have no labels, and with one to each question there is no agreement to learn from: "
                "collect them with n of 4 or more"
            )
        # A real label outranks agreement, for every answer to that question that says the same.
        given = {
            (self.keys[row], vote_of(one)): one.label
            for row, one in enumerate(self.samples)
            if one.label is not None and one.label_source != "made"
        }
        for each in rest:
            for one in filter(lacks_label, each.all_answers):
                if (label := given.get((each.key, vote_of(one)))) is not None:
                    one.label, one.label_source = label, "feedback"
        label_by_agreement(rest)

    def _among(self, seen: Seen, groups: Sequence[str]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each of these, whether any of its rows trained the verifier, and whether any validated it."""
        alike, of_row = digests(self.likenesses), np.array(self.groups, object)
        trained, validated = (set(of_row[np.isin(alike, each)]) for each in (seen.trained, seen.validated))
        return np.array([each in trained for each in groups]), np.array([each in validated for each in groups])

    def _split(self, rows: NDArray[np.int64], labels: NDArray[np.float32]) -> Split:
        """Rows are ordered by their content, so that the order of a file changes no fit."""
        samples = self.samples
        rows = np.array(sorted(rows, key=lambda row: (self.groups[row], self.keys[row], samples[row].text)), int)
        # Texts answer no question: those of a group are rivals, as in a minimal pair.
        questions = [samples[row].group if samples[row].question is None else self.keys[row] for row in rows]
        groups = [self.groups[row] for row in rows]
        return Split(rows, [samples[row] for row in rows], labels[rows], _numbered(questions), _numbered(groups))


def _numbered(names: list[str]) -> NDArray[np.int64]:
    return np.unique(np.array(names, dtype=object), return_inverse=True)[1]
