"""The rows of a user's file, checked and in one shape."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, get_args

from ...errors import InvalidInput
from ...storage.tables import column_key, read_table
from .grading import reference_form
from .settings import CollectSettings, Column

Kind = Literal["generate", "answer", "text"]

_NEEDS: dict[Kind, tuple[Column, ...]] = {
    "answer": ("question", "answer", "label"),
    "generate": ("question", "answers"),
    "text": ("text", "label"),
}
_LABELS: dict[str, Literal[0, 1]] = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "correct"), 1),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", "incorrect"), 0),
}
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'|" r'"(?:[^"\\]|\\.)*"')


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
    references: tuple[str, ...] = ()  # in grading's normal form

    def content(self) -> bytes:
        """All that decides its samples, whichever way its file was saved."""
        return json.dumps([value for name, value in vars(self).items() if name != "where"]).encode()


def read_examples(settings: CollectSettings) -> Iterator[Example]:
    keys: dict[Column, str] = {column: column_key(name) for column, name in settings.columns.items()}
    keys |= {column: column for column in get_args(Column) if column not in keys and column not in keys.values()}
    number = -1
    for number, record in enumerate(read_table(settings.input_file, list(keys.values()))):
        cells = {column: record.cells[key] for column, key in keys.items() if key in record.cells}
        try:
            if number == 0 and (absent := [name for column, name in settings.columns.items() if column not in cells]):
                raise InvalidInput(f"columns names {', '.join(absent)}, which this row does not have")
            example = _example(number, record.where, cells, settings)
        except InvalidInput as error:
            raise InvalidInput(f"{record.where}: {error}") from None
        yield example
    if number < 0:
        raise InvalidInput(f"{settings.input_file} has no rows")


def _example(number: int, where: str, cells: dict[Column, Any], settings: CollectSettings) -> Example:
    kind = _kind(cells, settings)
    source: Column = "text" if kind == "text" else "question"
    own = _text(source, cells[source])
    if not own.strip():
        raise InvalidInput(f"the {source} is empty")
    template = settings.prompt_template or f"{{{source}}}"
    if f"{{{source}}}" not in template:
        raise InvalidInput(f"prompt_template has no {{{source}}} for this row")
    common: dict[str, Any] = {
        "number": number,
        "where": where,
        "kind": kind,
        "id": _text("id", cells.get("id", "")).strip() or str(number),
        "group": _text("group", cells.get("group", "")).strip() or hashlib.sha256(own.encode()).hexdigest()[:16],
        "prompt": template.replace(f"{{{source}}}", own),
    }
    if kind == "generate":
        references = tuple(reference_form(each, settings.grading) for each in _references(cells["answers"]))
        return Example(**common, question=own, references=references)
    if kind == "answer":
        return Example(**common, question=own, text=_text("answer", cells["answer"]), label=_label(cells["label"]))
    return Example(**common, text=own, label=_label(cells["label"]))


def _kind(cells: dict[Column, Any], settings: CollectSettings) -> Kind:
    allowed = [kind for kind in _NEEDS if settings.mode in (None, "generate" if kind == "generate" else "embed")]
    filled = {column for column, value in cells.items() if value != "" or column == "answer"}
    for kind in allowed:
        if filled.issuperset(_NEEDS[kind]):
            return kind
    choices = ", or ".join(" + ".join(_NEEDS[kind]) for kind in allowed)
    hint = '{"answers": "answer"} grades against the answer' if "answer" in filled else '{"question": "prompt"}'
    raise InvalidInput(
        f"a row needs {choices}, and this one has {' + '.join(sorted(filled)) or 'none of them'}. "
        f"The setting columns maps other names: {hint}"
    )


def _text(column: Column, value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a spreadsheet's 18.0 is 18
    if not isinstance(value, str | int | float | Decimal):
        raise InvalidInput(f"the {column} must be text or a number, not {type(value).__name__} {value!s:.80}")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"the {column} holds a lone surrogate at character {error.start + 1}") from None
    return str(value)


def _label(value: Any) -> Literal[0, 1]:
    label = _LABELS.get(str(value).strip().casefold())
    if label is None:
        raise InvalidInput(f"the label must be 1 or 0, true or false, yes or no, not {value!r:.80}")
    return label


def _references(value: Any) -> list[str]:
    if isinstance(value, str):
        value = _list_in_a_cell(value.strip())
    references = [
        _text("answers", each) for each in (value if isinstance(value, list) else [value]) if each is not None
    ]
    if not (references := [each for each in references if each.strip()]):
        raise InvalidInput("the answers are empty")
    return references


def _list_in_a_cell(cell: str) -> list[Any]:
    """`a|b`, or a list as JSON, Python or numpy prints it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return list(cell.split("|"))
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        if _QUOTED.sub("", cell[1:-1]).strip(", \n"):
            raise InvalidInput(f'the answers {cell!r:.80} are no list: write ["a", "b"] or a|b') from None
    try:
        return [ast.literal_eval(quoted) for quoted in _QUOTED.findall(cell)]
    except (ValueError, SyntaxError) as error:
        raise InvalidInput(f"the answers {cell!r:.80} are no list: {error}") from None
