"""From a cell's value to text, a label or references, and which cell plays which part."""

import json
import math
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal, get_args

from ..core.errors import InvalidInput
from .tables import MISSING, ReadingNotes, Record, Shown, column_key, nested

Column = Literal[
    "id", "group", "question", "answers", "answer", "text", "label", "choices", "messages", "system",
    "context", "unanswerable", "spans",
]  # fmt: skip
Columns = dict[Column, str | list[str] | None]
LabelKind = Literal["binary", "class", "number"]

MAX_KEPT_CHARACTERS = 2**16
_OTHER_NAMES: dict[Column, tuple[str, ...]] = {
    "answers": (
        *("references", "reference", "reference_answer", "reference_answers", "correct_answer", "correct_answers"),
        *("expected_answer", "expected_output", "expected", "gold_answer", "gold_answers", "gold", "ground_truth"),
    ),
    "answer": ("answerKey",),
    "label": ("correct", "is_correct"),
    "context": ("contexts", "passage", "passages", "document", "documents", "paragraph", "retrieved_contexts"),
    "unanswerable": ("is_impossible",),
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt",),
}
_SHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!", "#SPILL!"}
_LABELS: dict[str, Literal[0, 1]] = {
    **dict.fromkeys(("1.0", "true", "t", "yes", "y", "correct", "right"), 1),
    **dict.fromkeys(("0.0", "false", "f", "no", "n", "incorrect", "wrong"), 0),
}


class Layout:
    """Where each part is looked for. A column that `columns` gives to one part does not also play its own."""

    def __init__(self, columns: Columns) -> None:
        self._mapped = {part: path for part, path in columns.items() if path}
        taken = {column_key(path.partition(".")[0]) for part in self._mapped for path in self.paths(part)}
        self._usual = {
            part: [name for name in (part, *_OTHER_NAMES.get(part, ())) if column_key(name) not in taken]
            for part in get_args(Column)
            if part not in columns
        }

    def paths(self, *parts: Column) -> list[str]:
        found = [self._mapped[part] if part in self._mapped else self._usual.get(part, []) for part in parts]
        return [path for each in found for path in ([each] if isinstance(each, str) else each)]

    def found(self, record: Record, *parts: Column) -> list[str]:
        """The paths from which this row's parts are read."""
        there = {part: [path for path in self.paths(part) if record.get(path) is not MISSING] for part in parts}
        return [path for part, paths in there.items() for path in (paths if part in self._mapped else paths[:1])]

    def rivals(self, record: Record) -> dict[Column, list[str]]:
        """The parts that several of this row's columns could play. The first is read."""
        there = {
            part: [name for name in names if record.get(name) is not MISSING] for part, names in self._usual.items()
        }
        return {part: names for part, names in there.items() if names[1:]}

    def absent(self, record: Record) -> list[str]:
        return [path for path in self.paths(*self._mapped) if record.get(path) is MISSING]

    def cells(self, record: Record) -> dict[Column, Any]:
        """Without nulls. Several paths give a list."""
        found: dict[Column, Any] = {}
        for part, names in self._usual.items():
            found[part] = next((value for name in names if (value := record.get(name)) is not MISSING), None)
        for part, path in self._mapped.items():
            values = [None if (value := record.get(each)) is MISSING else value for each in self.paths(part)]
            found[part] = values[0] if isinstance(path, str) else values
        return {part: value for part, value in found.items() if value is not None}


def as_text(name: str, value: Any) -> str:
    if isinstance(value, dict):
        raise InvalidInput(f"the {name} must be text or a number, and is an object. {_path_advice(name, value)}")
    if isinstance(value, list | bytes) or value is None:
        raise InvalidInput(f"the {name} must be text or a number, not {type(value).__name__} {value!s:.80}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a spreadsheet's 18.0 is 18
    elif isinstance(value, float) and math.isfinite(value):
        value = format(Decimal(repr(value)), "f")  # not 1e-05, whose last number is 5
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"the {name} holds a lone surrogate at character {error.start + 1}") from None
    return str(value)


def as_name(name: str, value: Any) -> str:
    """Text that is compared with other text, so that two ways to write an accent must not differ."""
    return unicodedata.normalize("NFC", as_text(name, value).strip())


def as_label(value: Any, name: str = "label") -> Literal[0, 1]:
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    with suppress(ValueError):
        text = str(float(text))  # however a spreadsheet formats a number: 1, 1.00 or 1E+00
    label = _LABELS.get(text)
    if label is None:
        raise InvalidInput(f"the {name} must be 1 or 0, true or false, yes or no, not {value!r:.80}")
    return label


def as_target(value: Any, kind: LabelKind) -> str | float:
    text = as_name("label", value)
    if kind == "class" and text:
        return text
    with suppress(ValueError):
        if math.isfinite(number := float(value.number if isinstance(value, Shown) else text)):
            return number
    raise InvalidInput(f"the label must be a {kind}, with a point for decimals, not {value!r:.80}")


def as_list(name: str, value: Any) -> list[Any]:
    """A list, one value, `a|b`, or a list as JSON, Python or numpy prints it."""
    value = nested(value)
    if isinstance(value, str):
        text = value.strip()
        if (text.startswith("[") and text.endswith("]")) or text.startswith(("{'", '{"', "['", '["', "[{")):
            raise InvalidInput(f'the {name} {text!r:.80} are no list: write ["a", "b"] or a|b')
        return list(text.split("|"))
    items = value if isinstance(value, list) else [value]
    return [each for item in items for each in (item if isinstance(item, list) else [item])]


def as_references(value: Any) -> list[str]:
    """Empty only for an empty list, which says that no answer is right."""
    if isinstance(value, str) and value in _SHEET_ERRORS:
        raise InvalidInput(
            f"the reference {value} is a spreadsheet's error; if it is meant, write {json.dumps([value])}"
        )
    items = as_list("answers", value)
    if isinstance(nested(value), str) and items[1:]:
        if _is_one_formula(items):
            items = [value]
        elif " |" in value or "| " in value:
            both = (json.dumps(each, ensure_ascii=False) for each in ([value], [item.strip() for item in items]))
            raise InvalidInput("the | may be text or part references: write {:.200} or {:.200}".format(*both))
    texts = (as_text("answers", each).strip() for each in items if each is not None)
    if not (references := list(dict.fromkeys(filter(None, texts)))) and items:
        raise InvalidInput("the answers are empty")
    return references


def _is_one_formula(pieces: list[str]) -> bool:
    """As `|x|`, `a || b` and `P(A|B)` are, whose bars part nothing."""
    is_open = any(sum(map(piece.count, "([{")) != sum(map(piece.count, ")]}")) for piece in pieces)
    return is_open or "" in pieces[:-1] or (len(pieces) % 2 == 1 and pieces[-1] == "")


def kept_columns(record: Record, used: list[str], notes: ReadingNotes) -> dict[str, Any]:
    """The cells that the store would otherwise lose, as plain JSON."""
    kept: dict[str, Any] = {}
    keys = set(map(column_key, used))
    for name, value in record.cells:
        if not (name := name.strip().encode(errors="replace").decode()) or column_key(name) in keys:
            continue
        text = json.dumps(value, ensure_ascii=False, default=_plain)
        if len(text) > MAX_KEPT_CHARACTERS:
            notes.add(record.where, f"the column {name} is not kept, having over {MAX_KEPT_CHARACTERS} characters")
            continue
        while name in kept:
            name += "_"
        kept[name] = json.loads(text.encode(errors="replace"), parse_constant=lambda _: None)
    return kept


def _plain(value: Any) -> str:
    return f"({len(value)} bytes)" if isinstance(value, bytes) else str(value)


def _path_advice(name: str, value: dict[Any, Any]) -> str:
    keys = [str(key) for key in value]
    likeliest = next((key for key in keys if key.casefold() in ("text", "aliases", "stem")), "".join(keys[:1]))
    example = json.dumps({name: f"{name}.{likeliest}"})
    return f"Its fields are {', '.join(keys):.200}; the setting columns takes a dotted path, as in {example}"
