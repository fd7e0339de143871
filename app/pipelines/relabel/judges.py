"""The two sources of new labels."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...core.errors import InvalidInput
from ...data.cells import Column, LabelKind, Layout, as_label, as_name, as_references, as_target
from ...data.choices import AnswerKeys
from ...data.tables import Notes, Record, read_table
from ...grading.grader import Grader
from ...store.states import Sample, StateStore
from .settings import RelabelSettings

_NO_LABEL = "none"


class Judge(Protocol):
    settings: dict[str, Any]
    """What the new store's settings gain."""

    def __call__(self, sample: Sample, is_greedy: bool) -> dict[str, Any]:
        """The fields to change. A store's rows come first, and then those of its greedy answers."""

    def finish(self) -> None:
        """Raises if the labels did not fit the store. Nothing has been replaced yet."""


class ByFile:
    def __init__(self, settings: RelabelSettings, store: StateStore, notes: Notes) -> None:
        self._store, self._notes = store, notes
        self._kind: LabelKind = settings.label_kind or store.manifest.settings.get("label_kind", "binary")
        self.settings = {"label_kind": self._kind}
        self._given: dict[str, tuple[str, dict[str, Any]]] = {}  # by id: its place in the file, and the fields
        self._used = Counter[str]()
        self._by_answer: dict[tuple[str, str], dict[str, Any]] = {}
        self._read(settings)

    def __call__(self, sample: Sample, is_greedy: bool) -> dict[str, Any]:
        name, answer = as_name("id", sample.id), (sample.group, sample.text.strip())
        if name not in self._given or (is_greedy and self._used[name]):
            # The same answer to the same question is as right when it is the greedy one.
            if is_greedy and not sample.hit_cap and not sample.corrected and answer not in self._by_answer:
                self._notes.add(f"The greedy answer {sample.id}", "not in labels_file, so its label is as it was")
            return self._by_answer.get(answer, {}) if is_greedy and not (sample.hit_cap or sample.corrected) else {}
        where, fields = self._given[name]
        self._used[name] += 1
        if self._used[name] > 1:
            raise InvalidInput(f"{where}: several rows of {self._store.path} have the id {name!r:.80}")
        if sample.hit_cap:
            self._notes.add(where, "that answer was cut off, and so gets no label")
            return {}
        self._by_answer[answer] = fields
        return fields | {"corrected": None}

    def finish(self) -> None:
        if unknown := [name for name in self._given if not self._used[name]]:
            others = f", nor {len(unknown) - 1:,} more of the file's" if unknown[1:] else ""
            raise InvalidInput(
                f"{self._given[unknown[0]][0]}: {self._store.path} has no row with the id {unknown[0]!r:.80}{others}. "
                f"Its ids are like {next(iter(self._store)).id!r:.80}"
            )

    def _read(self, settings: RelabelSettings) -> None:
        assert settings.labels_file
        layout = Layout(settings.columns)
        reading = settings.reading(layout.paths("label"), layout.paths("id"), self._notes)
        for record in read_table(settings.labels_file, reading):
            with _at(record.where):
                self._take(record.where, _cells(record, layout))
        if not self._given:
            raise InvalidInput(f"{settings.labels_file} has no row with both an id and a label")

    def _take(self, where: str, cells: dict[Column, Any]) -> None:
        if not (name := as_name("id", cells.get("id", ""))):
            raise InvalidInput("a row needs an id and a label; the setting columns maps other names")
        if not (text := str(label := cells.get("label", "")).strip()):
            return self._notes.add(where, "no label, so that row's is as it was")
        if self._kind == "binary":
            fields: dict[str, Any] = {
                "label": None if text.casefold() == _NO_LABEL else as_label(label),
                "target": None,
            }
        else:
            fields = {"label": None, "target": as_target(label, self._kind)}
        first, earlier = self._given.setdefault(name, (where, fields))
        if earlier != fields:
            raise InvalidInput(f"the id {name!r:.80} has another label in {first}")


class ByGrading:
    def __init__(self, settings: RelabelSettings, store: StateStore, notes: Notes) -> None:
        assert settings.grading
        self._store, self._notes, self._file = store, notes, settings.references_file
        self._grader = Grader(settings.grading, settings.grading_function)
        self.settings = {"grading": settings.grading, "grading_function": settings.grading_function_name}
        self._samples_have_numbers = store.manifest.settings.get("n", 1) > 1
        self._given: dict[str, _References] = {}
        self._keys = AnswerKeys(settings.choice_key)
        self._judged = 0
        if self._file:
            self._read(self._file, settings)

    def __call__(self, sample: Sample, is_greedy: bool) -> dict[str, Any]:
        fields = self._references_for(sample, is_greedy)
        sample = sample.model_copy(update=fields)
        fields["vote"] = self._grader.vote(sample)
        place = f"The {'greedy answer' if is_greedy else 'row'} {sample.id}"
        if not self._grader.can_judge(sample):
            if not sample.hit_cap:
                self._notes.add(place, "no references, so its label is as it was")
            return fields
        self._judged += 1
        if sample.corrected:
            self._notes.add(place, "its label was corrected, and stays")
            return fields
        with _at(f"{self._store.path}, id {sample.id!r:.80}"):
            return fields | {"label": self._grader.label(sample)}

    def finish(self) -> None:
        self._keys.check_counting(str(self._file), self._notes)
        if not self._judged:
            cause = f"none of its ids is in {self._file}" if self._file else "give references_file, or labels_file"
            raise InvalidInput(f"{self._store.path} has no finished answer with references to grade against: {cause}")

    def _references_for(self, sample: Sample, is_greedy: bool) -> dict[str, Any]:
        # Several samples are ID/0, ID/1 and so on. Beside a lone one, the greedy answer is ID/greedy.
        has_ending = self._samples_have_numbers != is_greedy and sample.generated is not False
        names = [sample.id.rpartition("/")[0], sample.id] if has_ending else [sample.id]
        if not (given := next((self._given[name] for name in names if name in self._given), None)):
            return {}
        if sample.question and given.question not in sample.question:
            raise InvalidInput(f"{given.where}: its question is not that of the id {sample.id!r:.80} in the store")
        with _at(given.where):
            choices = sample.choices
            return {"references": self._keys.right(given.answers, choices) if choices else as_references(given.answers)}

    def _read(self, path: Path, settings: RelabelSettings) -> None:
        """Ids are as `collect` gives them: a row's own, or else its number."""
        layout = Layout(settings.columns)
        reading = settings.reading(layout.paths("answers", "answer"), layout.paths("id", "question"), self._notes)
        for number, record in enumerate(read_table(path, reading)):
            with _at(record.where):
                cells = {part: value for part, value in _cells(record, layout).items() if value != ""}
                if (answers := cells.get("answers", cells.get("answer"))) is None:
                    continue
                name, question = as_name("id", cells.get("id", number)), cells.get("question")
                given = _References(record.where, question if isinstance(question, str) else "", answers)
                if (first := self._given.setdefault(name, given)) is not given:
                    raise InvalidInput(f"{first.where} has the id {name!r:.80} too")


class _References(NamedTuple):
    where: str
    question: str
    answers: Any


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{where}: {error}") from None


def _cells(record: Record, layout: Layout) -> dict[Column, Any]:
    if record.fault:
        raise InvalidInput(record.fault)
    return layout.cells(record)
