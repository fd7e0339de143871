"""JSON Lines, a JSON array, and a JSON document that holds its rows somewhere inside, as SQuAD's does."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from ...core.compression import inner_suffix
from ...core.errors import InvalidInput, TooLarge
from .record import Record, TableReading, column_key
from .text import MAX_ROW_CHARACTERS, read_lines

MAX_DOCUMENT_CHARACTERS = 2**30
_FILLED = re.compile(r"\S")


def read_json(path: Path, reading: TableReading) -> Iterator[Record]:
    """Either layout is found under either name, so the content decides."""
    longest = MAX_DOCUMENT_CHARACTERS if inner_suffix(path) == ".json" else MAX_ROW_CHARACTERS
    lines = read_lines(path, reading.encoding, longest)
    start, filled = [], []
    for line in lines:
        start.append(line)
        filled += [line.strip()] if line.strip() else []
        if len(filled) == 2:
            break
    # A document has one line, or else a first line that is not whole and a second that is no row of its own.
    if len(filled) == 2 and filled[0][0] in "[{" and not _is_json(filled[0]):
        is_document = filled[0][0] == "[" or not _is_json(filled[1])
    else:
        is_document = len(filled) == 1 and filled[0][0] == "["
    values = _document(path, chain(start, lines)) if is_document else _line_by_line(path, chain(start, lines))
    for where, value in values:
        if isinstance(value, Record):
            yield value
        else:
            yield from _rows(where, "", _chosen(where, value, reading.split), [], reading)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _line_by_line(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                value = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, JSONDecodeError) else error
                value = Record(where, fault=f"each line must be one JSON object ({cause})")
            yield where, value


def _document(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """One value, or several indented ones in a row, as `jq` prints them."""
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARACTERS:
            raise TooLarge(f"{path}: a JSON document has at most {MAX_DOCUMENT_CHARACTERS} characters; use JSON Lines")
    text, decoder, end, number = "".join(parts), json.JSONDecoder(strict=False), 0, 1
    parts.clear()
    while found := _FILLED.search(text, end):
        start = found.start()
        number += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except JSONDecodeError as error:
            place = f"{path}, line {error.lineno}, character {error.colno}"
            raise InvalidInput(f"{place}: not JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{path}, line {number}: not JSON ({error})") from None
        yield f"{path}, line {number}" if number > 1 else str(path), value
        number += text.count("\n", start, end)


def _chosen(where: str, value: Any, split: str | None) -> Any:
    if not split:
        return value
    if not isinstance(value, dict) or split not in value:
        keys = f", but {', '.join(value):.200}" if isinstance(value, dict) else ""
        raise InvalidInput(f"{where} has no key {split!r}{keys}", "split")
    return {split: value[split]}


def _rows(where: str, trail: str, value: Any, outer: list[tuple[str, Any]], reading: TableReading) -> Iterator[Record]:
    """An object that is no row, and holds one list of objects, stands for those. They inherit its other fields."""
    place = f"{where}, {trail}" if trail else where
    if isinstance(value, list) and not trail:
        for index, item in enumerate(value):
            yield from _rows(where, f"item {index + 1}", item, outer, reading)
        return
    if not isinstance(value, dict):
        yield Record(place, fault=f"a row must be a JSON object, not {json.dumps(value):.60}")
        return
    if value and all(isinstance(cell, dict) and "0" in cell for cell in value.values()):
        yield Record(place, fault='it is saved column by column; in pandas, use to_json(orient="records")')
        return
    own = set(map(column_key, value))
    cells = [*value.items(), *((name, cell) for name, cell in outer if column_key(name) not in own)]
    lists = [name for name, cell in value.items() if _holds_objects(cell) and not reading.knows(name)]
    if not lists or reading.has_main(value):
        yield Record(place, cells)
    elif len(lists) > 1 and not trail:
        raise InvalidInput(f"{place} holds several lists of rows: choose among {', '.join(lists):.200}", "split")
    elif len(lists) > 1 or trail.count(".") > 8:
        yield Record(place, cells)
    else:
        inherited = [(name, cell) for name, cell in cells if name != lists[0] and column_key(name) != "id"]
        for index, item in enumerate(value[lists[0]]):
            yield from _rows(where, f"{trail}.{lists[0]}[{index}]".lstrip("."), item, inherited, reading)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
