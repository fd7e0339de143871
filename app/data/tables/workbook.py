"""Excel workbooks."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from ...core.errors import InvalidInput, LasttokenError, TooLarge, one_line
from .record import MAX_TITLE_LINES, Reading, Record

MAX_UNPACKED_BYTES = 2**31


def read_workbook(path: Path, reading: Reading) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
                raise TooLarge(f"{path} unpacks to {size} bytes, and the limit is {MAX_UNPACKED_BYTES}: save it as CSV")
        with closing(_open(path, results=True)) as results, closing(_open(path, results=False)) as formulas:
            name, above, header = _find_table(path, results, reading)
            rows = zip(_rows(results[name]), _rows(formulas[name]), strict=True)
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


def _find_table(path: Path, book: Any, reading: Reading) -> tuple[str, int, list[str]]:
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


def _record(where: str, header: list[str], cells: Any, as_typed: Any, reading: Reading) -> Record:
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
        case int(number) | float(number) if "%" in cell.number_format:
            return f"{number * 100:.15g}%"
        case int(number) if set(cell.number_format) == {"0"}:
            return str(number).zfill(len(cell.number_format))
        case float(number):
            return float(f"{number:.15g}")
        case datetime.datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
    return cell.value
