"""The questions of a store that the model answered itself, each with its answers in the order they were drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ..store.states import Sample, StateStore, common_layers
from ..verifier.recipe import Recipe


@dataclass(frozen=True)
class Question:
    cluster: str  # questions of one cluster are not independent
    rows: list[int]  # as `LabelledStates.states_at` counts them; the first is of the store itself
    answers: list[Sample]
    greedy: tuple[int, Sample] | None  # its row, and the answer


class QuestionSplits(NamedTuple):
    train: list[Question]
    validation: list[Question]
    test: list[Question]
    calibration: list[Question]


def find_questions(
    stores: Sequence[StateStore], samples: Sequence[Sample], recipe: Recipe | None, clusters: Sequence[str]
) -> list[Question]:
    """None without a recipe, since a server could not ask as they were asked."""
    if recipe is None:
        return []
    greedy_stores = [inner for store in stores if (inner := store.greedy)]
    common_layers([*stores, *greedy_stores])
    greedy_answers = (sample for store in greedy_stores for sample in store)
    greedy = {(each.group, each.question): (row, each) for row, each in enumerate(greedy_answers, len(samples))}
    questions = []
    generated = (row for row, sample in enumerate(samples) if _is_generated(sample, recipe))
    for key, run in groupby(generated, lambda row: (samples[row].group, samples[row].question)):
        rows = list(run)[: recipe.n]
        if len(rows) == recipe.n and _was_judged([samples[row] for row in rows]):
            first = greedy.get(key) if recipe.sampling_temperature else (rows[0], samples[rows[0]])
            questions.append(Question(clusters[rows[0]], rows, [samples[row] for row in rows], first))
    return questions


def lacks_label(answer: Sample) -> bool:
    return answer.label is None and not answer.hit_cap


def _was_judged(answers: Sequence[Sample]) -> bool:
    """A question that nobody judged says nothing. One whose answers were all cut off is one that the model failed."""
    return any(each.label is not None for each in answers) or all(each.hit_cap for each in answers)


def _is_generated(sample: Sample, recipe: Recipe) -> bool:
    """A row that does not say so is known by its settings, or by the number that `collect` gives each sample."""
    if sample.generated is not None:
        return sample.generated
    _, slash, number = sample.id.rpartition("/")
    return sample.question is not None and (
        recipe.mode == "generate" or (recipe.n > 1 and bool(slash) and number.isdecimal())
    )
