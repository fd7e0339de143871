"""The rows of a user's dataset, checked and in one shape."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import regex

from ..core.errors import InvalidInput
from .cells import Column, as_label, as_name, as_references, as_target, as_text, kept_columns
from .choices import AnswerKeys, Choices
from .dataset import Dataset
from .question import Question
from .rows import Kind, ReadRow, Rows
from .spans import MarkedSpan, read_spans
from .tables import ReadingNotes, Record, column_key

BAD_ROW_ADVICE = "Mend the row, or set skip_bad_rows"
_LISTED_BAD_ROWS = 100
_LIKE_REFERENCES = regex.compile(r"answer|(?<![a-z])(ref|gold|target)|solution|truth|expect|correct|response|output")
_LIKE_OPTIONS = regex.compile(r"(?:\w*_)?(?:option|choice|alternative)s?_?\w?|(?:op|opt_?|answer_?)[a-j1-9]|[ab]")
_LIKE_A_KEY = regex.compile(r"\(?[A-Ja-j0-9][.)]?")


@dataclass(frozen=True)
class Example:
    number: int  # from 0, blank rows not counted
    where: str
    kind: Kind
    id: str
    group: str
    question: Question  # of the kind `text`, the text
    answer: str | None = None  # the given one
    label: Literal[0, 1] | None = None
    target: str | float | None = None
    references: list[str] | None = None  # empty, every answer is wrong
    spans: list[MarkedSpan] | None = None
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or self.target is not None


@dataclass
class Findings:
    notes: ReadingNotes = field(default_factory=ReadingNotes)
    skipped: list[dict[str, str]] = field(default_factory=list)  # each has `row` and `cause`
    template: str | None = None  # the dataset's `prompt_template`, or the one that its columns call for


class _Undecided(InvalidInput):
    """Skipping such rows would leave out one kind of question, and so flatter a promise."""


def read_examples(
    dataset: Dataset, findings: Findings | None = None, check: Callable[[Example], object] = bool
) -> Iterator[Example]:
    """Bad rows are raised together, after the last good one. `check` may refuse a row too."""
    findings = findings or Findings()
    reader, has_any, may_skip = _Reader(dataset, findings.notes), False, dataset.skip_bad_rows
    refused: list[dict[str, str]] = []
    for number, record in enumerate(islice(reader.rows.records(), dataset.limit)):
        try:
            check(example := reader.example(number, record))
        except InvalidInput as error:
            is_skipped = may_skip and not isinstance(error, _Undecided)
            (findings.skipped if is_skipped else refused).append({"row": record.where, "cause": str(error)})
            continue
        has_any, findings.template = True, reader.rows.template.text
        if not refused:
            yield example
    if refused:
        advice = "Mend them, or set skip_bad_rows" if refused[1:] else BAD_ROW_ADVICE
        is_advised = has_any and not may_skip and not reader.has_empty_cells
        raise InvalidInput(_listed(refused) + (f". {advice}" if is_advised else ""))
    if not has_any:
        causes = f" that can be used. {_listed(findings.skipped)}" if findings.skipped else ""
        raise InvalidInput(f"{dataset.source_name} has no rows{causes}")
    reader.keys.check_counting(dataset.source_name)


class FileQuestion(NamedTuple):
    where: str
    id: str | None
    question: Question


def read_questions(dataset: Dataset, notes: ReadingNotes) -> Iterator[FileQuestion]:
    """Each row's question, with the fields of `prompt_template`. References play no part."""
    rows = Rows(dataset.model_copy(update={"mode": "generate"}), notes)
    for record in rows.records():
        try:
            row = rows.read(record)
            yield FileQuestion(
                record.where, as_name("id", row.cells["id"]) if "id" in row.cells else None, row.question
            )
        except InvalidInput as error:
            raise InvalidInput(f"{record.where}: {error}") from None


def _listed(bad_rows: list[dict[str, str]]) -> str:
    """A line for each cause."""
    places = defaultdict(list)
    for each in bad_rows:
        places[each["cause"]].append(each["row"])
    lines = []
    for cause, (first, *others) in islice(places.items(), _LISTED_BAD_ROWS):
        short = ", ".join(where.rpartition(", ")[2] for where in others[:_LISTED_BAD_ROWS])
        short += ", ..." if others[_LISTED_BAD_ROWS:] else ""
        lines.append(f"{first}: {cause}" + (f". The same in {short}" if others else ""))
    return "\n".join([f"{len(bad_rows):,} rows cannot be used.", *lines] if bad_rows[1:] else lines)


def _left_out(row: ReadRow, others: dict[str, Any]) -> Iterator[str]:
    """The other columns that its prompt does not show."""
    return (name for name in others if column_key(name) not in row.question.fields)


class _Reader:
    def __init__(self, dataset: Dataset, notes: ReadingNotes) -> None:
        self._dataset, self._notes = dataset, notes
        self.rows, self.keys = Rows(dataset, notes), AnswerKeys(dataset.choice_key)
        self.has_empty_cells = False

    def example(self, number: int, record: Record) -> Example:
        row = self.rows.read(record)
        cells, kind, label_kind = row.cells, row.kind, self._dataset.label_kind
        answer = as_text("answer", cells["answer"]) if kind == "answer" else None
        spans = read_spans(cells["spans"], answer) if answer is not None and "spans" in cells else None
        label = None if kind == "generate" else cells.get("label", None if spans is None else not spans)
        holder: Column = "answer" if kind == "generate" and "answers" not in cells else "answers"
        references = None
        if label is None or self._dataset.grades_labelled_rows:
            references = self._references(row, holder)
        else:
            with suppress(InvalidInput):  # they decide nothing, and are kept for a later grading
                references = self._given(cells.get("answers"), row.question.choices) or None

        used: list[Column] = ["id", "group", "text" if kind == "text" else "question"]
        used += ["label"] if label is not None else []
        used += ["answer", "spans"] if kind == "answer" else []
        used += ["choices"] if row.question.choices else [holder] if references is not None else []
        columns = kept_columns(record, self.rows.layout.found(record, *used), self._notes)
        if label is None and references is None and self._dataset.needs_references:
            self._note_the_lack(row, columns)
        if kind == "generate" and references and _LIKE_A_KEY.fullmatch(references[0]):
            self._check_options(row, columns)
        return Example(
            number=number,
            where=record.where,
            kind=kind,
            id=as_name("id", cells.get("id", "")) or str(number),
            group=as_name("group", cells.get("group", "")) or row.question.likeness,
            question=row.question,
            answer=answer,
            label=as_label(label) if label is not None and label_kind == "binary" else None,
            target=as_target(label, label_kind) if label is not None and label_kind != "binary" else None,
            references=references,
            spans=spans,
            columns=columns,
        )

    def _references(self, row: ReadRow, holder: Column) -> list[str] | None:
        flag = row.cells.get("unanswerable")
        if flag is not None and as_label(flag, "column unanswerable"):
            return []
        references = self._given(row.cells.get(holder), row.question.choices)
        if references == [] and flag is not None:
            raise InvalidInput("the references are an empty list, and unanswerable is false")
        is_empty = references is None and row.empty & {"answers", holder}
        if is_empty and flag is None and self._dataset.needs_references:
            self.has_empty_cells = True
            raise _Undecided(
                "the cell of references is empty. If the question has no right answer, write [] there; "
                "if it has one, write it, or delete the row"
            )
        return references

    def _given(self, value: Any, choices: Choices | None) -> list[str] | None:
        if value is None:
            return None
        return self.keys.right(value, choices) if choices else as_references(value)

    def _check_options(self, row: ReadRow, others: dict[str, Any]) -> None:
        """The model would be asked for a letter, and never shown what it stands for."""
        names = [name for name in _left_out(row, others) if _LIKE_OPTIONS.fullmatch(column_key(name))]
        if names and not row.question.choices and "choices" not in self._dataset.columns:
            mapping = json.dumps({"choices": names if names[1:] else names[0]}, ensure_ascii=False)
            raise _Undecided(
                f"the prompt would leave out {', '.join(names)}. If the reference names one of these choices, "
                f'set columns to {mapping}; if not, to {{"choices": null}}'
            )

    def _note_the_lack(self, row: ReadRow, others: dict[str, Any]) -> None:
        is_known = "answers" in self._dataset.columns or self.rows.layout.found(row.record, "answers", "answer")
        unused = _left_out(row, others)
        if not is_known and (name := next((each for each in unused if _LIKE_REFERENCES.search(each.lower())), None)):
            raise _Undecided(
                f'no references. If {name} holds them, set columns to {{"answers": "{name}"}}; '
                'if there are none, to {"answers": null}'
            )
        self._notes.add(
            row.record.where, "no references, so no label: such rows train by agreement, and certify nothing"
        )
