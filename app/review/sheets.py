"""A review as a spreadsheet: items out, labels in."""

import csv
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import InvalidInput
from ..core.files import atomic_path
from ..data.cells import as_label
from ..data.tables import MISSING, Record, TableReading, read_table
from .desk import Mark
from .pool import Item

_FORMULA = ("=", "+", "-", "@")


def write_items(path: Path, items: Sequence[Item]) -> None:
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8-sig", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["answer_id", "label", "question", "answer", "given_with_it"])
        for each in items:
            turns = ((turn["role"], turn.get("content")) for turn in each.history)
            rest = "\n\n".join(f"{name}: {text}" for name, text in (*turns, *each.fields.items()))
            rows.writerow([each.answer_id, "", *map(_as_text, (each.question, each.answer, rest))])


def read_marks(path: Path) -> dict[str, Mark]:
    """A row with an empty label is left out. `skip` is "cannot tell", and `none` takes a label back."""
    marks: dict[str, Mark] = {}
    for record in read_table(path, TableReading(["answer_id"], ["label", "question", "answer"])):
        try:
            id, cell = _cells(record)
            mark = "skip" if cell in ("skip", "?") else None if cell in ("none", "") else as_label(cell)
            if cell and marks.setdefault(id, mark) != mark:
                raise InvalidInput(f"{id} has another label further up")
        except InvalidInput as error:
            raise InvalidInput(f"{record.where}: {error}") from None
    return marks


def _cells(record: Record) -> tuple[str, str]:
    if record.fault:
        raise InvalidInput(record.fault)
    if (label := record.get("label")) is MISSING:
        raise InvalidInput("there is no column named label")
    return str(record.get("answer_id")).strip(), "" if label is None else str(label).strip().casefold()


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA) else cell
