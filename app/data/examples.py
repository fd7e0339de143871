"""The rows of a user's dataset, checked and in one shape."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple, get_args

from ..core.errors import InvalidInput
from ..grading.grader import reference_form
from ..pipelines.collect.source import Source
from .cells import Column, Layout, as_label, as_name, as_references, as_target, as_text, kept_columns
from .choices import AnswerKeys, Choices, lettered_columns, listed, read_choices
from .conversations import holds_turns, read_conversation
from .row_template import Template
from .tables import Notes, Record, nested

Kind = Literal["generate", "answer", "text"]
Cells = dict[Column, Any]

BAD_ROW_ADVICE = "Mend the row, or set skip_bad_rows"


@dataclass(frozen=True)
class Example:
    number: int  # from 0, blank rows not counted
    where: str
    kind: Kind
    id: str
    group: str
    prompt: str  # the question, or the text, inside the template
    question: str | None = None
    text: str = ""  # the given answer, or the text
    label: Literal[0, 1] | None = None
    target: str | float | None = None
    forms: tuple[str, ...] = ()  # of the references that will decide its label, as grading compares them
    references: list[str] | None = None
    choices: Choices | None = None
    history: list[dict[str, Any]] = field(default_factory=list)  # the turns before the question
    prompt_digest: str | None = None
    from_row: tuple[str, ...] = ()  # what its prompt has of it, beside the question
    columns: dict[str, Any] = field(default_factory=dict)

    def content(self) -> bytes:
        """All that decides its samples, whichever way its file was saved. Stores hold a digest of this."""
        own = [self.number, self.kind, self.id, self.group, self.prompt, self.question, self.text, self.label]
        return json.dumps(
            [*own, self.forms, *(each for each in (self.history, self.target) if each not in ([], None))]
        ).encode()


@dataclass
class Findings:
    notes: Notes = field(default_factory=Notes)
    skipped: list[dict[str, str]] = field(default_factory=list)  # each has `row` and `cause`


def read_examples(source: Source, findings: Findings | None = None) -> Iterator[Example]:
    findings = findings or Findings()
    reader, has_any = _Reader(source, findings.notes), False
    for number, record in enumerate(islice(reader.records(), source.limit)):
        try:
            example = reader.example(number, record)
        except InvalidInput as error:
            if not source.skip_bad_rows:
                raise InvalidInput(f"{record.where}: {error}. {BAD_ROW_ADVICE}") from None
            findings.skipped.append({"row": record.where, "cause": str(error)})
            continue
        has_any = True
        yield example
    if not has_any:
        first = [f" that can be used. {each['row']}: {each['cause']}" for each in findings.skipped[:1]]
        raise InvalidInput(f"{source.source_name} has no rows{''.join(first)}")
    reader.keys.check_counting(source.source_name, findings.notes)


class Asked(NamedTuple):
    where: str
    id: str | None
    question: str  # with its choices, unless the template places those
    prompt: str
    history: list[dict[str, Any]]
    filled: Collection[str]  # the template's other names that the row had


def read_questions(source: Source, notes: Notes) -> Iterator[Asked]:
    """Each row as `collect` would put it to the model. Its references play no part."""
    reader = _Reader(source, notes)
    for record in reader.records():
        try:
            yield reader.asked(record)
        except InvalidInput as error:
            raise InvalidInput(f"{record.where}: {error}") from None


class _Reader:
    def __init__(self, source: Source, notes: Notes) -> None:
        self._source, self._notes = source, notes
        self._layout = Layout(source.columns)
        self._template = Template(source.prompt_template, notes)
        self._is_confirmed = False  # a row has had all that `columns` names
        self.keys = AnswerKeys(source.choice_key)

    def records(self) -> Iterator[Record]:
        main, names = self._layout.paths("question", "text", "messages"), self._template.names
        if not (self._template.has("question") or self._template.has("text")):
            main += names[-1:]  # of the columns that make up a prompt, the last is the row's own
        others = [*self._layout.paths(*get_args(Column)), *names]
        return self._source.records(self._source.reading(main, others, self._notes))

    def example(self, number: int, record: Record) -> Example:
        cells = self._cells(record)
        history, is_log = self._take_conversation(cells)
        kind = self._kind(cells, record, is_log)
        choices = read_choices(cells["choices"]) if kind != "text" and "choices" in cells else None
        is_labelled, label_kind = kind != "generate" and "label" in cells, self._source.label_kind
        holder: Column = "answer" if kind == "generate" and "answers" not in cells else "answers"
        references = None
        forms: tuple[str, ...] = ()
        if is_labelled:
            with suppress(InvalidInput):  # they decide nothing, and are kept for a later grading
                references = self._references(cells.get("answers"), choices)
        elif references := self._references(cells.get(holder), choices):
            forms = self._forms(references, choices)
        elif not self._source.grading_function:
            self._notes.add(record.where, "no references, so no label; relabel can add labels later")

        own, prompt, context = self._prompt(record, cells, kind, choices)
        used: list[Column] = ["id", "group", "text" if kind == "text" else "question"]
        used += ["label"] if is_labelled else []
        used += ["answer"] if kind == "answer" else []
        used += ["choices"] if choices else [holder] if references else []
        history = [] if kind == "text" else history
        identity = as_name("question", own) + (json.dumps([*context.values(), history]) if context or history else "")
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return Example(
            number=number,
            where=record.where,
            kind=kind,
            id=as_name("id", cells.get("id", "")) or str(number),
            group=as_name("group", cells.get("group", "")) or digest,
            prompt_digest=digest if context or history else None,
            prompt=prompt,
            question=None if kind == "text" else own,
            text=as_text("answer", cells["answer"]) if kind == "answer" else own if kind == "text" else "",
            label=as_label(cells["label"]) if is_labelled and label_kind == "binary" else None,
            target=as_target(cells["label"], label_kind) if is_labelled and label_kind != "binary" else None,
            forms=forms,
            references=references,
            choices=choices,
            history=history,
            from_row=(
                *context,
                *(["choices"] if choices else []),
                *("system" if turn["role"] == "system" else "messages" for turn in history),
            ),
            columns=kept_columns(record, self._layout.paths(*used), self._notes),
        )

    def asked(self, record: Record) -> Asked:
        cells = self._cells(record)
        history, is_log = self._take_conversation(cells)
        choices = read_choices(cells["choices"]) if "choices" in cells else None
        question, prompt, context = self._prompt(record, cells, self._kind(cells, record, is_log), choices)
        name = as_name("id", cells["id"]) if "id" in cells else None
        return Asked(record.where, name, question, prompt, history, context.keys())

    def _cells(self, record: Record) -> Cells:
        """The parts that are filled in. A given answer may be empty."""
        if record.fault:
            raise InvalidInput(record.fault)
        if not self._is_confirmed and (absent := self._layout.absent(record)):
            raise InvalidInput(f"columns names {', '.join(absent)}, and this row has {_names(record)}")
        self._is_confirmed = True
        found = self._layout.cells(record)
        cells = {part: value for part, value in found.items() if value != "" or (part == "answer" and "label" in found)}
        if cells.get("answer") == "" and "label" not in cells:
            del cells["answer"]
        if "choices" not in self._source.columns and not self._template.has("a"):
            cells = {"choices": options, **cells} if (options := lettered_columns(record)) else cells
        return cells

    def _take_conversation(self, cells: Cells) -> tuple[list[dict[str, Any]], bool]:
        """Moves a conversation's last turns into `question` and `answer`. Gives those before, and if it had both."""
        history, is_log = [], False
        if holds_turns(cells.get("question")):
            cells["messages"] = cells.pop("question")
        if "messages" in cells and ("messages" in self._source.columns or not cells.keys() & {"question", "text"}):
            conversation = read_conversation(cells["messages"])
            history, cells["question"] = conversation.history, conversation.question
            if is_log := conversation.answer is not None:
                cells["answer"] = conversation.answer
                if self._source.mode == "generate":
                    cells.setdefault("answers", [conversation.answer])
        if not (history and history[0]["role"] == "system") and (system := as_text("system", cells.get("system", ""))):
            history = [{"role": "system", "content": system}, *history]
        if history and "question" in cells and self._source.chat is False:
            raise InvalidInput("a system prompt or a conversation needs chat; without it, use prompt_template")
        return history, is_log

    def _kind(self, cells: Cells, record: Record, is_log: bool) -> Kind:
        mode, has = self._source.mode, set(cells)
        if not has & {"question", "text"} and self._template.names and not self._template.has("question"):
            has.add("question" if has & {"answer", "answers", "choices"} or "label" not in has else "text")
        if mode != "generate" and has >= {"question", "answer"} and ("label" in has or is_log or mode):
            return "answer"
        if mode != "embed" and "question" in has and ("answers" in has or has >= {"choices", "answer"} or mode):
            return "generate"
        if mode != "generate" and "text" in has and ("label" in has or mode):
            return "text"
        if not mode and "question" in has and not has & {"answer", "label"}:
            return "generate"
        needed: list[Column] = ["label"] if has & {"question", "text"} else ["question", "text"]
        for part in needed:
            if part not in has and any(record.get(path) in ("", None) for path in self._layout.paths(part)):
                raise InvalidInput(f"the {part} is empty")
        hint = '{"question": "prompt"}'
        if has >= {"question", "answer"}:
            hint = f'{{"answers": "answer{_likeliest_field(cells["answer"])}"}} grades against the answer'
        needs = {"generate": "a question", "embed": "question + answer, or text"}.get(
            mode or "", "a question, with answers or with answer + label, or else text + label"
        )
        raise InvalidInput(
            f"a row needs {needs}, and this one has {' + '.join(sorted(cells)) or 'none of them'} among its columns "
            f"{_names(record)}. The setting columns maps other names: {hint}"
        )

    def _references(self, value: Any, choices: Choices | None) -> list[str] | None:
        if value is None:
            return None
        return self.keys.right(value, choices) if choices else as_references(value)

    def _forms(self, references: list[str], choices: Choices | None) -> tuple[str, ...]:
        if choices or self._source.grading_function:
            return tuple(references)
        return tuple(reference_form(reference, self._source.grading) for reference in references)

    def _prompt(
        self, record: Record, cells: Cells, kind: Kind, choices: Choices | None
    ) -> tuple[str, str, dict[str, str]]:
        """The row's question or text, the prompt made of it, and what else of the row is in that prompt."""
        template = self._template
        part: Column = "text" if kind == "text" else "question"
        own: dict[str, str] = {part: as_text(part, cells[part])} if part in cells else {}
        if own and not own[part].strip():
            raise InvalidInput(f"the {part} is empty")
        asked = own.get(part, "")
        if choices and (template.has("choices") or not own):
            own["choices"] = listed(choices)
        elif choices:
            own[part] += f"\n{listed(choices)}"
        if not template.text:
            return own[part], own[part], {}
        withheld = self._layout.paths("label", "answers") + (self._layout.paths("answer") if kind != "text" else [])
        values = template.values(record, own, withheld)
        prompt = template.filled(values)
        if not values or asked not in prompt:
            raise InvalidInput(f"prompt_template has no {{{part}}} for this row")
        if choices and listed(choices) not in prompt:
            prompt += f"\n{listed(choices)}"
        return own.get(part, prompt), prompt, {name: value for name, value in values.items() if name != part}


def _names(record: Record) -> str:
    return f"{', '.join(name for name, _ in record.cells if name):.300}"


def _likeliest_field(answer: Any) -> str:
    fields = nested(answer)
    names = [name for name in fields if name.casefold() in ("aliases", "text")] if isinstance(fields, dict) else []
    return f".{names[0]}" if names else ""
