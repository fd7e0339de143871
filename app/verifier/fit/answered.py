"""The states of one or more stores, and the questions that they answer. One layer is in memory at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...checking.reading import Reading, readings_of
from ...core.errors import InvalidInput
from ...store.sample import Sample
from ...store.states import PROMPT, StateStore, common_layers
from ..recipe import Recipe, Subject
from ..verifier import DecidingMode
from .copies import copy_keys, likenesses, merged_groups
from .questions import NEVER_CERTIFY, Asked, find_questions
from .splits import MIN_GROUPS

Source = int | Literal["prompt"]


class AnsweredStates:
    """`asked` has the questions under `recipe`. In check mode each is one supplied answer."""

    def __init__(self, stores: Sequence[StateStore]) -> None:
        self.stores, self.origin = stores, stores[0].origin
        by_store = [list(store) for store in stores]
        self.samples = [sample for samples in by_store for sample in samples]
        self.likenesses = likenesses(self.samples)
        self.keys = copy_keys(self.samples, self.likenesses)
        self.groups = merged_groups(self.samples, self.keys)
        self._rows = [
            list(enumerate(samples, start))
            for samples, start in zip(by_store, accumulate(map(len, by_store), initial=0), strict=False)
        ]
        self.greedy_stores: list[StateStore] = []
        self.recipe, self.own = main_recipe(stores, by_store)
        self.asked = self._generated() if _is_for_answering(self.samples) else []
        self.subject = subject_of(self.samples, generated=bool(self.asked))
        if self.recipe and self.subject == "supplied answers":
            self.asked = self._supplied()
        self.mode: DecidingMode | None = None
        if self.recipe and self.asked:
            self.mode = "check" if self.subject == "supplied answers" else "answer"
            self.recipe = self.recipe.fitted_to([each.answers[0] for each in self.asked])
        self.layers = common_layers([*stores, *self.greedy_stores])
        with_questions = [stores[at] for at in self.own] if self.mode else stores
        self.has_prompts = all(PROMPT in store.manifest.files for store in with_questions) and (
            bool(self.mode) or all(sample.question is not None for sample in self.samples)
        )

    def states_at(self, source: Source, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """A copy. The files are mapped only meanwhile, so their pages do not add up in this process.

        Rows are counted through the stores, and on through their stores of greedy answers.
        """
        states, start = np.zeros((len(rows), self.stores[0].manifest.width), np.float32), 0
        for store in (*self.stores, *self.greedy_stores):
            inside = (rows >= start) & (rows < start + len(store))
            if source != "prompt" or PROMPT in store.manifest.files:
                states[inside] = _mapped(store, source)[rows[inside] - start]
            start += len(store)
        return states

    def readings(self, rows: Sequence[int]) -> Iterator[Reading]:
        """Of supplied answers whose tokens were kept."""
        places = [(store, row) for store in self.stores for row in range(len(store))]
        for store, run in groupby((places[row] for row in rows), lambda place: place[0]):
            yield from readings_of(store, [row for _, row in run])

    def check(self) -> None:
        for store in (*self.stores, *self.greedy_stores):
            for layer in self.layers:
                check_states(store, layer)
            if PROMPT in store.manifest.files:
                check_states(store, "prompt")

    def _generated(self) -> list[Asked]:
        """None without a recipe, since a server could not ask as they were asked."""
        asked, start = [], len(self.samples)
        for at in self.own if self.recipe else ():
            assert self.recipe
            greedy = self.stores[at].greedy
            greedy_rows = list(enumerate(greedy or (), start))
            asked += find_questions(self._rows[at], greedy_rows, self.recipe, self.keys, self.groups)
            self.greedy_stores += [greedy] if greedy else []
            start += len(greedy_rows)
        return asked

    def _supplied(self) -> list[Asked]:
        """Several answers to one question are each checked, and the same answer is checked once."""
        return [
            Asked(
                f"{self.keys[row]} {' '.join(sample.text.casefold().split())}", self.groups[row], [row], [sample], None
            )
            for at in self.own
            for row, sample in self._rows[at]
            if sample.question is not None and not sample.generated
        ]


def main_recipe(stores: Sequence[StateStore], samples: Sequence[Sequence[Sample]]) -> tuple[Recipe | None, list[int]]:
    """The recipe that most questions were asked by, and the places of its stores. Generated answers go first."""
    generated = [{each.question_key for each in own if each.generated} for own in samples]
    answering = _is_for_answering([each for own in samples for each in own])
    found: dict[str, list[tuple[int, Recipe]]] = defaultdict(list)
    for at, store in enumerate(stores):
        if (recipe := Recipe.among(store.manifest.settings)) and (generated[at] or not answering):
            found[recipe.identity(answering)].append((at, recipe))
    if not found:
        return None, []
    sizes = {
        name: sum(len(generated[at] if answering else samples[at]) for at, _ in own) for name, own in found.items()
    }
    own = found[max(sorted(found), key=sizes.__getitem__)]
    recipe = min((each for _, each in own), key=lambda each: each.n)
    parts = sorted({part for _, each in own for part in each.from_rows})
    changes = {"temperature": recipe.sampling_temperature, "from_rows": parts}
    return recipe.model_copy(update=changes), [at for at, _ in own]


def _is_for_answering(samples: Sequence[Sample]) -> bool:
    """Supplied answers only help, unless the generated ones are a few rows that lacked a label."""
    generated = [each for each in samples if each.generated]
    judged = {each.question_key for each in generated if each.label is not None}
    supplied = sum(not each.generated and each.label_source not in NEVER_CERTIFY for each in samples)
    return len(judged) >= MIN_GROUPS or len({each.question_key for each in generated}) > supplied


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
