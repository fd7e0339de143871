"""What a table's row asks, and what is to be done with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ..core.errors import InvalidInput
from .cells import Column, Layout, as_text
from .choices import lettered_columns, read_choices
from .conversations import Turn, holds_turns, read_conversation
from .dataset import Dataset
from .question import Question, as_field
from .tables import MISSING, ReadingNotes, Record, column_key, nested
from .template import OWN, Template

Kind = Literal["generate", "answer", "text"]
Cells = dict[Column, Any]

_WITH_PASSAGES = "Answer the question from the passages alone.\n\n{context}\n\nQuestion: {question}"


@dataclass(frozen=True)
class ReadRow:
    record: Record
    kind: Kind
    question: Question
    cells: Cells  # the parts that are filled in
    empty: set[Column]  # those whose cell is there, and empty


class Rows:
    def __init__(self, dataset: Dataset, notes: ReadingNotes) -> None:
        self._dataset, self._notes = dataset, notes
        self.layout, self.template = Layout(dataset.columns), Template(dataset.prompt_template)
        if isinstance(path := dataset.columns.get("question"), str) and not self.template.own:
            self.template = self.template.renamed(column_key(path), "question")
        self._is_confirmed = False  # a row has had all that `columns` names

    def records(self) -> Iterator[Record]:
        if not self.template.own:
            raise InvalidInput(
                "has no {question} or {text}. Where another column is the question, name it in columns, "
                'as in {"question": "claim"}',
                "prompt_template",
            )
        main = self.layout.paths("question", "text", "messages")
        others = [*self.layout.paths(*get_args(Column)), *self.template.fields]
        return self._dataset.records(self._dataset.reading(main, others, self._notes))

    def read(self, record: Record) -> ReadRow:
        if record.fault:
            raise InvalidInput(record.fault)
        if not self._is_confirmed:
            self._confirm(record)
        found = self.layout.cells(record)
        empty = {part for part, value in found.items() if isinstance(value, str) and not value.strip()}
        # An answer that is plainly a given one may be empty.
        kept = {"answer"} if "label" in found.keys() - empty or self._dataset.mode == "embed" else set()
        cells = {part: value for part, value in found.items() if part not in empty - kept}
        history, is_log = self._take_conversation(cells)
        if "choices" not in self._dataset.columns and "a" not in self.template.names:
            cells = {"choices": options, **cells} if (options := lettered_columns(record)) else cells
        is_named = "label" in self._dataset.columns or record.get("label") is not MISSING
        if not is_named and not cells.keys() & {"answer", "text"}:
            cells.pop("label", None)  # with nothing to judge, `correct` is no label
        kind = self._kind(cells, empty, record, is_log)
        part: Column = "text" if kind == "text" else "question"
        if self.template.own != part and self.template.text:
            raise InvalidInput(f"prompt_template has no {{{part}}} for this row")
        question = Question(as_text(part, cells[part]), self._fields(record, kind))
        if kind != "text":
            choices = read_choices(cells["choices"]) if "choices" in cells else None
            question = Question(question.text, question.fields, choices, history)
            question = question.under(as_text("system", cells.get("system", "")))
            self._check_passages(record, cells)
        self.template.fill(question)
        return ReadRow(record, kind, question, cells, empty)

    def _confirm(self, record: Record) -> None:
        """The first row shows whether `columns` fits, and whether questions come with passages."""
        if absent := self.layout.absent(record):
            raise InvalidInput(f"columns names {', '.join(absent)}, and this row has {_names(record)}")
        self._is_confirmed = True
        for part, (read, other, *_) in self.layout.rivals(record).items():
            advice = f'To choose, set columns to {{"{part}": "{other}"}}'
            self._notes.add(record.where, f"the column {read} is read, and not {other}. {advice}")
        if not self.template.text and self.layout.found(record, "question", "messages"):
            passages = "".join(f"{{{name}}}\n\n" for name in self._passages(record))
            self.template = Template(_WITH_PASSAGES.replace("{context}\n\n", passages) if passages else None)

    def _passages(self, record: Record) -> list[str]:
        found = self.layout.found(record, "context")
        return ["context"] if found and "context" in self._dataset.columns else found

    def _check_passages(self, record: Record, cells: Cells) -> None:
        if "context" not in cells or (self.template.text and self.template.fields):
            return
        name = self._passages(record)[0]
        raise InvalidInput(
            f"the prompt would leave out the column {name}. Put {{{name}}} in prompt_template, "
            'or set columns to {"context": null}'
        )

    def _fields(self, record: Record, kind: Kind) -> dict[str, str]:
        telling: list[Column] = ["label", "answers", "spans", "unanswerable"]
        telling += ["answer"] if kind != "text" else []
        fields = {}
        for name in self.template.fields:
            is_mapped = name == "context" and self._dataset.columns.get("context")
            value = self.layout.cells(record).get("context") if is_mapped else record.get(name)
            advice = f"For the text {{{name}}} itself, write {{{{{name}}}}}"
            if value is MISSING:
                raise InvalidInput(f"prompt_template has {{{name}}}, which is none of {_names(record)}. {advice}")
            if name not in OWN and name in map(column_key, self.layout.paths(*telling)):
                raise InvalidInput(f"{{{name}}} in prompt_template would give the answer or label away. {advice}")
            fields[name] = as_field(name, value)
            if not fields[name].strip() and name in self._passages(record):
                self._notes.add(record.where, f"the {name} is empty, so the question is asked without it")
        return fields

    def _take_conversation(self, cells: Cells) -> tuple[list[Turn], bool]:
        """Moves a conversation's last turns into `question` and `answer`. Gives those before, and if it had both."""
        if holds_turns(cells.get("question")):
            cells["messages"] = cells.pop("question")
        if "messages" not in cells or ("messages" not in self._dataset.columns and cells.keys() & {"question", "text"}):
            return [], False
        conversation = read_conversation(cells["messages"])
        cells["question"] = conversation.question
        if conversation.answer is not None:
            cells["answer"] = conversation.answer
            if self._dataset.mode == "generate":
                cells.setdefault("answers", [conversation.answer])
        return conversation.history, conversation.answer is not None

    def _kind(self, cells: Cells, empty: set[Column], record: Record, is_log: bool) -> Kind:
        mode, has = self._dataset.mode, set(cells)
        if mode != "generate" and has >= {"question", "answer"} and (has & {"label", "spans"} or is_log or mode):
            return "answer"
        if (
            mode in (None, "generate")
            and "question" in has
            and ("answers" in has or has >= {"choices", "answer"} or mode)
        ):
            return "generate"
        if mode in (None, "embed") and "text" in has and ("label" in has or mode):
            return "text"
        if not mode and "question" in has and not has & {"answer", "label"}:
            return "generate"
        needed: list[Column] = ["label"] if has & {"question", "text"} else ["question", "text"]
        for part in needed:
            if part not in has and (part in empty or self.layout.found(record, part)):
                raise InvalidInput(f"the {part} is empty")
        hint = '{"question": "prompt"}'
        if has >= {"question", "answer"}:
            hint = f'{{"answers": "answer{_likeliest_field(cells["answer"])}"}} grades against the answer'
        needs = {"generate": "a question", "embed": "question + answer, or text", "check": "question + answer"}.get(
            mode or "", "a question, with references or with answer + label, or else text + label"
        )
        raise InvalidInput(
            f"a row needs {needs}, and this one has {' + '.join(sorted(cells)) or 'none of them'} among its columns "
            f"{_names(record)}. The setting columns maps other names: {hint}"
        )


def _names(record: Record) -> str:
    return f"{', '.join(name for name, _ in record.cells if name):.300}"


def _likeliest_field(answer: Any) -> str:
    fields = nested(answer)
    names = [name for name in fields if name.casefold() in ("aliases", "text")] if isinstance(fields, dict) else []
    return f".{names[0]}" if names else ""
