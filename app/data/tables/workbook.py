"""Excel workbooks."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from xlfmt import format_value

from ...core.errors import InvalidInput, LasttokenError, TooLarge, one_line
from .record import MAX_TITLE_LINES, Record, Shown, TableReading

MAX_UNPACKED_BYTES = 2**31
# Excel shows the first with as many digits as fit, and the others in the order of the reader's own country.
_SHOWN_AS_STORED = {"General", "@", "mm-dd-yy", "m/d/yy h:mm"}


def read_workbook(path: Path, reading: TableReading) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
                raise TooLarge(f"{path} unpacks to {size} bytes, and the limit is {MAX_UNPACKED_BYTES}: save it as CSV")
        with closing(_open(path, results=True)) as results, closing(_open(path, results=False)) as formulas:
            name, above, header = _find_table(path, results, reading)
            merged = _merged_downwards(results[name])
            rows = zip(*(_filled_in(book[name], merged) for book in (results, formulas)), strict=True)
            for number, (cells, as_typed) in islice(enumerate(rows, 1), above, None):
                record = _record(f"{path}, sheet {name}, row {number}", header, cells, as_typed, reading)
                if record.fault or any(title != value for title, value in record.cells):  # joined tables repeat it
                    yield record
    except LasttokenError:
        raise
    except Exception as error:  # a damaged file fails anywhere in the zip, XML and workbook libraries
        raise InvalidInput(f"{path} is not readable as an xlsx workbook ({one_line(error)})") from None


def _open(path: Path, results: bool) -> Any:
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
        return load_workbook(path, read_only=True, data_only=results)


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state a wrong size, and the rows past it would be lost
    return sheet.iter_rows()


def _merged_downwards(sheet: Any) -> dict[tuple[int, int], int]:
    """The last row of each merged range, by its first row and column. A streamed sheet does not list them."""
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    merged = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, top, _, bottom = range_boundaries(element.get("ref"))
                merged[top, column - 1] = bottom
            element.clear()
    return merged


def _filled_in(sheet: Any, merged: dict[tuple[int, int], int]) -> Iterator[list[Any]]:
    """A cell that is merged over several rows is in each."""
    from openpyxl.cell.read_only import EMPTY_CELL

    above: dict[int, tuple[int, Any]] = {}
    for number, row in enumerate(_rows(sheet), 1):
        cells = dict(enumerate(row))
        above |= {column: (last, cell) for column, cell in cells.items() if (last := merged.get((number, column)))}
        if any(cell.value is not None for cell in row):
            cells |= {column: cell for column, (last, cell) in above.items() if number <= last}
        yield [cells.get(column, EMPTY_CELL) for column in range(max(cells, default=-1) + 1)]


def _find_table(path: Path, book: Any, reading: TableReading) -> tuple[str, int, list[str]]:
    """The sheet, the number of its header's row, and the header."""
    sheets = [sheet for sheet in book.worksheets if reading.split in (None, sheet.title)]
    if not sheets:
        raise InvalidInput(f"{path} has no sheet {reading.split!r}, but {', '.join(book.sheetnames):.200}", "split")
    tables, first = [], []
    for sheet in sheets:
        start = [[str(_value(cell)) for cell in row] for row in islice(_rows(sheet), MAX_TITLE_LINES + 1)]
        first += start[:1]
        if (place := reading.header_among(start)) is not None:
            tables.append((sheet.title, place + 1, start[place]))
    if not tables:
        raise reading.no_header(path, first[0] if first else "")
    if len(tables) > 1:
        raise InvalidInput(f"{path} has several tables: choose among {', '.join(each[0] for each in tables)}", "split")
    return tables[0]


def _record(where: str, header: list[str], cells: Any, as_typed: Any, reading: TableReading) -> Record:
    for name, cell, typed in zip(header, cells, as_typed, strict=False):
        is_uncalculated = typed.data_type == "f" and cell.value is None and cell.data_type != "str"
        if name and (is_uncalculated or cell.data_type == "e"):
            cause = "a formula with no saved result: open and save the file" if is_uncalculated else cell.value
            if reading.knows(name):
                return Record(where, fault=f"the cell {typed.coordinate} holds {cause}")
            reading.notes.add(where, f"the column {name} holds an error, or a formula with no saved result")
    return Record(where, list(zip_longest(header, map(_value, cells[: len(header)]), fillvalue="")))


def _value(cell: Any) -> Any:
    """As the sheet shows it, where that differs from what it stores."""
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None:
            return ""
        case str(text):
            return unescape(text).replace("\r\n", "\n").strip()
        case bool(truth):
            return truth
    stored = float(f"{cell.value:.15g}") if isinstance(cell.value, float) else cell.value
    if isinstance(stored, datetime.datetime):
        stored = str(stored).removesuffix(" 00:00:00")
    text = "" if cell.number_format in _SHOWN_AS_STORED else _formatted(cell.value, cell.number_format)
    if not text.strip("#") or text == str(stored):
        return stored
    if not isinstance(stored, int | float):
        return text.removesuffix(" 00:00:00").removesuffix(" 0:00:00")
    # Accountants show a minus by brackets or by colour, and no grader would read it so.
    shown = Shown(f"-{text.replace('(', '').replace(')', '')}" if stored < 0 and "-" not in text else text)
    shown.number = stored
    return shown


def _formatted(value: Any, number_format: str) -> str:
    with suppress(ValueError, TypeError, OverflowError):  # then it is read as stored
        number = value / datetime.timedelta(days=1) if isinstance(value, datetime.timedelta) else value
        return " ".join(format_value(number, number_format).split())
    return ""
