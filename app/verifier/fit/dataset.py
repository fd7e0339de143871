"""Labelled states from one or more stores. One layer is in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...answer.questions import QuestionSplits, find_questions
from ...core.errors import InvalidInput
from ...store.states import PROMPT, Sample, StateStore, common_layers
from ..recipe import Recipe, Subject
from .splits import merged_groups, split_by_group

Source = int | Literal["prompt"]


@dataclass(frozen=True)
class Split:
    rows: NDArray[np.int64]  # ascending, counted through all the stores
    samples: list[Sample]
    labels: NDArray[np.float32]
    groups: NDArray[np.int64]  # numbered from 0: the answers to one question, among which best-of-n picks
    clusters: NDArray[np.int64]  # numbered from 0: merged groups, which splits and the bootstrap keep whole


class LabelledStates:
    """Raises `InvalidInput` for stores that no verifier can be trained on."""

    def __init__(
        self, stores: Sequence[StateStore], val_split: float, test_split: float, seed: int, calibration_split: float = 0
    ) -> None:
        self.stores = stores
        self.origin = stores[0].origin
        self.layers = common_layers(stores)
        self.samples = [sample for store in stores for sample in store]
        self.has_prompts = all(PROMPT in store.manifest.files for store in stores) and all(
            sample.question is not None for sample in self.samples
        )
        labels = np.array([sample.label for sample in self.samples], dtype=np.float32)
        clusters = merged_groups(self.samples)
        store_of_row = np.repeat(np.arange(len(stores)), [len(store) for store in stores])
        self.recipe = shared_recipe(stores)
        asked = find_questions(stores, self.samples, self.recipe, clusters)
        self.subject = subject_of(self.samples, generated=bool(asked))
        parts = split_by_group(clusters, labels, val_split, test_split, seed, calibration_split if asked else 0)
        part_of_row = np.zeros(len(labels), int)
        for number, rows in enumerate(parts):
            part_of_row[rows] = number
        self.questions = QuestionSplits(
            *([each for each in asked if part_of_row[each.rows[0]] == number] for number in range(len(parts)))
        )
        self.train, self.validation, self.test = (
            Split(
                rows,
                [self.samples[row] for row in rows],
                labels[rows],
                _numbered([f"{store_of_row[row]} {self.samples[row].group}" for row in rows]),
                _numbered([clusters[row] for row in rows]),
            )
            for rows in (part[~np.isnan(labels[part])] for part in parts[:3])
        )
        self.greedy_stores = [greedy for store in stores if asked and (greedy := store.greedy)]
        for store in (*stores, *self.greedy_stores):
            for layer in self.layers:
                check_states(store, layer)
            if self.has_prompts:
                check_states(store, "prompt")

    def states(self, source: Source, split: Split) -> NDArray[np.float32]:
        return self.states_at(source, split.rows)

    def states_at(self, source: Source, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """A copy. The files are mapped only meanwhile, so their pages do not add up in this process.

        Rows are counted through the stores, and on through their stores of greedy answers.
        """
        states, start = np.empty((len(rows), self.stores[0].manifest.width), np.float32), 0
        for store in (*self.stores, *self.greedy_stores):
            inside = (rows >= start) & (rows < start + len(store))
            states[inside] = _mapped(store, source)[rows[inside] - start]
            start += len(store)
        return states


def shared_recipe(stores: Sequence[StateStore]) -> Recipe | None:
    """Stores that differ in more than their number of samples have none."""
    found = [Recipe.among(store.manifest.settings) for store in stores]
    recipes = [each.model_copy(update={"temperature": each.sampling_temperature}) for each in found if each]
    if len(recipes) < len(stores) or len({each.model_dump_json(exclude={"n"}) for each in recipes}) > 1:
        return None
    return min(recipes, key=lambda each: each.n)


def subject_of(samples: Sequence[Sample], generated: bool) -> Subject:
    if all(sample.question is None for sample in samples):
        return "texts"
    return "generated answers" if generated else "supplied answers"


def _mapped(store: StateStore, source: Source) -> NDArray[np.float32]:
    return np.asarray(store.prompt_hidden if source == "prompt" else store.layer(source))


def check_states(store: StateStore, source: Source) -> None:
    name = PROMPT if source == "prompt" else store.file(source)
    if len(bad := np.flatnonzero(~np.isfinite(_mapped(store, source)).all(axis=1))):
        raise InvalidInput(
            f"{store.path / name} has non-finite states in {len(bad)} rows, first in row {bad[0]} "
            f"(id {store.samples[bad[0]].id})"
        )
    store.verify(name)


def _numbered(names: list[str]) -> NDArray[np.int64]:
    return np.unique(np.array(names, dtype=object), return_inverse=True)[1]
