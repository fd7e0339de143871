"""The two sources of new labels."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import regex

from ...core.errors import InvalidInput
from ...data.cells import Column, LabelKind, Layout, as_label, as_name, as_references, as_target
from ...data.choices import AnswerKeys
from ...data.tables import ReadingNotes, Record, read_table
from ...grading.grader import Grader, attempt_of
from ...store.sample import Sample
from ...store.states import StateStore
from .settings import RelabelSettings

_NO_LABEL = "none"


class LabelSource(Protocol):
    settings: dict[str, Any]
    """What the new store's settings gain."""

    def relabel(self, batch: list[Sample], is_greedy: bool) -> None:
        """In place. A store's rows come first, and then its greedy answers."""

    def finish(self) -> None:
        """Raises if the labels did not fit the store. Nothing has been replaced yet."""


class _Verdict(NamedTuple):
    where: str
    fields: dict[str, Any]
    question: Any  # where the file has these two, they show that it is about this store
    text: Any


class ByFile:
    def __init__(self, settings: RelabelSettings, store: StateStore, notes: ReadingNotes) -> None:
        self._store, self._notes = store, notes
        self._kind: LabelKind = settings.label_kind or store.manifest.settings.get("label_kind", "binary")
        self.settings = {"label_kind": self._kind}
        self._given: dict[str, _Verdict] = {}
        self._used = Counter[str]()
        self._by_answer: dict[tuple[str, str], _Verdict] = {}
        self._read(settings)

    def relabel(self, batch: list[Sample], is_greedy: bool) -> None:
        for sample in batch:
            if not (verdict := self._verdict_on(sample, is_greedy)):
                continue
            label, target = verdict.fields["label"], verdict.fields["target"]
            if label is None or (label, target) != (sample.label, sample.target):
                sample.label_source = None if label is None else "dataset"
                sample.label_reason = None if label is None else "labels_file"
            sample.label, sample.target, sample.corrected = label, target, None

    def _verdict_on(self, sample: Sample, is_greedy: bool) -> _Verdict | None:
        name, answer = as_name("id", sample.id), (sample.question_key, sample.text.strip())
        if name not in self._given or (is_greedy and self._used[name]):
            if not is_greedy or sample.hit_cap or sample.corrected:
                return None
            if answer not in self._by_answer:
                self._notes.add(f"The greedy answer {sample.id}", "not in labels_file, so its label is as it was")
            # The same answer to the same question is as right when it is the greedy one.
            return self._by_answer.get(answer)
        verdict = self._given[name]
        self._used[name] += 1
        if self._used[name] > 1:
            raise InvalidInput(f"{verdict.where}: several rows of {self._store.path} have the id {name!r:.80}")
        for part, given, stored in [
            ("question", verdict.question, sample.question),
            ("text", verdict.text, sample.text),
        ]:
            if not _is_part_of(given, stored):
                raise InvalidInput(
                    f"{verdict.where}: its {part} is not that of the id {name!r:.80} in {self._store.path}. "
                    f"If the file is about this store all the same, leave its {part} column out"
                )
        if sample.hit_cap:
            self._notes.add(verdict.where, "that answer was cut off, and so gets no label")
            return None
        self._by_answer[answer] = verdict
        return verdict

    def finish(self) -> None:
        if unknown := [name for name in self._given if not self._used[name]]:
            others = f", nor {len(unknown) - 1:,} more of the file's" if unknown[1:] else ""
            raise InvalidInput(
                f"{self._given[unknown[0]].where}: {self._store.path} has no row with the id {unknown[0]!r:.80}"
                f"{others}. Its ids are like {next(iter(self._store)).id!r:.80}. "
                "A spreadsheet turns 7/1 into a date, unless that column is imported as text"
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
        first = self._given.setdefault(name, _Verdict(where, fields, cells.get("question"), cells.get("text")))
        if first.fields != fields:
            raise InvalidInput(f"the id {name!r:.80} has another label in {first.where}")


class ByGrading:
    def __init__(self, settings: RelabelSettings, store: StateStore, notes: ReadingNotes, grader: Grader) -> None:
        self._store, self._notes, self._file, self._grader = store, notes, settings.references_file, grader
        self.settings = grader.record() | ({"references_from": None} if self._file else {})
        self._given: dict[str, _References] = {}
        self._keys = AnswerKeys(settings.choice_key)
        self._used: set[str] = set()
        self._judged = 0
        if self._file:
            self._read(self._file, settings)

    def relabel(self, batch: list[Sample], is_greedy: bool) -> None:
        for sample in batch:
            place = f"The {'greedy answer' if is_greedy else 'row'} {sample.id}"
            if self._file and not self._take_references(sample):
                self._notes.add(place, "not in references_file, so its references are as they were")
            if not (attempt := attempt_of(sample)):
                continue
            if not self._grader.can_label(attempt):
                self._notes.add(place, "no references, so its label is as it was")
                continue
            self._judged += 1
            if sample.corrected:
                self._notes.add(place, "its label was corrected, and stays")
            with _at(f"{self._store.path}, id {sample.id!r:.80}"):
                self._grader.understood(sample.references or (), sample.asked)
        self._grader.grade(batch)

    def finish(self) -> None:
        self._keys.check_counting(str(self._file))
        if self._file and not self._used:
            example = next(iter(self._store)).item
            raise InvalidInput(
                f"{self._file}: none of its ids is in {self._store.path}, whose are like {example!r:.80}"
            )
        for name, given in self._given.items():
            if name not in self._used:  # a store may be of part of its dataset
                self._notes.add(given.where, "the store has no row with this id")
        if not self._judged:
            advice = "" if self._file else ": give references_file, or labels_file"
            raise InvalidInput(f"{self._store.path} has no finished answer with references to grade against{advice}")

    def _take_references(self, sample: Sample) -> bool:
        if not (name := next((each for each in (sample.item, sample.id) if each in self._given), None)):
            return False
        self._used.add(name)
        given = self._given[name]
        if not _is_part_of(given.question, sample.question):
            raise InvalidInput(f"{given.where}: its question is not that of the id {sample.id!r:.80} in the store")
        with _at(given.where):
            answers, choices = given.answers, sample.choices
            sample.references = self._keys.right(answers, choices) if choices else as_references(answers)
        return True

    def _read(self, path: Path, settings: RelabelSettings) -> None:
        """Ids are as `collect` gives them: a row's own, or else its number."""
        layout = Layout(settings.columns)
        reading = settings.reading(layout.paths("answers", "answer"), layout.paths("id", "question"), self._notes)
        for number, record in enumerate(read_table(path, reading)):
            with _at(record.where):
                cells = {part: value for part, value in _cells(record, layout).items() if value != ""}
                answers = cells.get("answers" if layout.found(record, "answers") else "answer")
                if as_label(cells.get("unanswerable", 0), "column unanswerable"):
                    answers = []
                if answers is None:
                    continue
                name, question = as_name("id", cells.get("id", number)), cells.get("question")
                given = _References(record.where, question if isinstance(question, str) else "", answers)
                if (first := self._given.setdefault(name, given)) is not given:
                    raise InvalidInput(f"{first.where} has the id {name!r:.80} too")
        if not self._given:
            raise InvalidInput(f"{path} has no row with references")


class _References(NamedTuple):
    where: str
    question: str
    answers: Any


def _is_part_of(given: Any, stored: str | None) -> bool:
    """By letters alone, since a spreadsheet rewrites numbers, dates, spaces and quotes."""
    if not isinstance(given, str) or stored is None:
        return True
    own, other = ("".join(regex.findall(r"\p{L}", as_name("text", each).casefold())) for each in (given, stored))
    return own in other or given.startswith("#")  # an error value, of a text that was taken for a formula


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
