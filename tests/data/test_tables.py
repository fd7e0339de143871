import datetime
import gzip
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.data.tables import MISSING, Record, TableReading, nested, read_table
from lasttoken.data.tables.text import MAX_ROW_CHARACTERS

CLEAN = [{"text": 'Né, "quoted";\nnext', "label": "1"}, {"text": "plain", "label": "0"}]
CELL = '"Né, ""quoted"";\nnext"'
JSONL = '{"text": "Né, \\"quoted\\";\\nnext", "label": "1"}\n{"text": "plain", "label": "0", "other": NaN}\n'


def records(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_table(path, TableReading(["text"], ["label"], **options)))


def read(path, content=None, **options):
    found = records(path, content, **options)
    if faults := [f"{record.where}: {record.fault}" for record in found if record.fault]:
        raise InvalidInput(faults[0])
    return [{name: record.get(name) for name in ("text", "label")} for record in found]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", f"text,label\n{CELL},1\nplain,0\n"),
        ("windows.CSV", f"\ufefftext,label\n{CELL},1\nplain,0".replace("\n", "\r\n")),
        ("excel.csv", f"sep=;\nText;LABEL ;;\n{CELL};1;;\n;;;\n\nplain;0;;\n"),
        ("titled.csv", f'My text, "labelled\n\nnote,text, label\nx,{CELL}, 1\n,plain ,0\n'),
        ("joined.tsv", f"text\tlabel\n{CELL}\t1\ntext\tlabel\nplain\t0\n"),
        ("marked.csv", f"\ufefftext,label\n{CELL},1\n\ufeffLabel,Text\n0,plain\n"),
        ("clean.jsonl", JSONL),
        ("lines.json", JSONL),
        ("array.json", json.dumps(CLEAN)),
        ("array.jsonl", json.dumps(CLEAN, indent=2)),
        ("jq.json", "\n".join(json.dumps(row, indent=2) for row in CLEAN)),
        ("wrapped.json", json.dumps({"version": 1, "data": CLEAN}, indent=1)),
        (
            "nested.json",
            json.dumps({"data": [{"label": row["label"], "rows": [{"text": row["text"]}]} for row in CLEAN]}),
        ),
        ("packed.jsonl.gz", gzip.compress(JSONL.encode())),
        ("packed.csv.zst", pa.compress(f"text,label\n{CELL},1\nplain,0\n".encode(), "zstd", asbytes=True)),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')),
    ],
    ids=lambda value: str(value)[:16],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == CLEAN


def test_parquet(tmp_path):
    rows = [{"Text": row["text"], "label": row["label"], "other": b"x"} for row in CLEAN]
    pq.write_table(pa.Table.from_pylist([rows[0], {}, rows[1]]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == CLEAN


def test_a_float32_is_the_number_that_was_written(tmp_path):
    lists = pa.array([{"all": [0.1, None]}], pa.struct({"all": pa.list_(pa.float32())}))
    pq.write_table(pa.table({"text": pa.array([0.1], pa.float32()), "label": lists}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"text": 0.1, "label": {"all": [0.1, None]}}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\nok,1\nN\xe9,1\n", "a.csv, line 3, character 2: not UTF-8"),
        ("a.csv", "text,label\n".encode("utf-16"), "line 1, character 1: not UTF-8"),
        ("a.csv", 'Title\ntext,label\n"two\nlines",1\nun,quoted,1\n', "line 5: 3 cells under 2 columns"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "text,Text,label\na,b,1\n", "two columns are named text"),
        ("a.csv", "sentence,ok\na,1\n", "no header .* starts with 'sentence,ok'"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3: each line must be one JSON object"),
        ("a.jsonl", "[1]\n", "item 1: a row must be a JSON object, not 1"),
        ("a.jsonl", "[" * 100_000, "line 1: not JSON"),
        ("a.jsonl", "x" * (MAX_ROW_CHARACTERS + 1), "line 1: longer than the limit"),
        ("a.parquet", "text,label\n", "not readable as Parquet"),
        ("a.xlsx", "", "not readable as an xlsx workbook"),
        ("a.xls", "", "ends in one of .jsonl"),
        ("a.json", '[\n{"text": "a"},\n]', "line 3, character 1: not JSON"),
        ("a.json", json.dumps({"train": CLEAN, "test": CLEAN}), "split: .* choose among train, test"),
        ("a.csv", "text,label\na,1\nTotal\n", "line 3: 1 cell under 2 columns"),
        ("a.tsv", 'text\tlabel\n"Open\t1\nplain\t0\nsix 6"\t1\n', "line 2: a quote opens here and closes on line 4"),
        ("a.jsonl.zst", pa.compress(JSONL.encode(), "zstd", asbytes=True)[:-5], "cannot be read after line"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_with_the_place(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    "texts", [['"Open', "plain", "last"], ['"Open', 'a "quoted" word', "last"], ['"Hi," she said', "plain", '6" long']]
)
def test_each_line_of_a_tsv_with_no_quoting_is_a_row(tmp_path, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [row["text"] for row in read(tmp_path / "a.tsv", content)] == texts
    assert [each.where[-6:] for each in records(tmp_path / "a.tsv")] == ["line 2", "line 3", "line 4"]


def test_quotes_that_may_have_joined_rows_are_refused_until_quoting_decides(tmp_path):
    content = 'text,label\n"Open,1\nplain,0\nsix 6",1\n'
    for stray in (content, content.replace("plain", "a, b,0\nplain"), 'text\n"Why?\nWho?\nIs it 6"\n'):
        with pytest.raises(InvalidInput, match="line 2: a quote opens here"):
            read(tmp_path / "a.csv", stray)
    assert len(read(tmp_path / "a.csv", f'text,label\n{CELL},1\n"Well, one\ntwo",0\n')) == 2
    for name, separator in [("a.csv", ","), ("a.tsv", "\t")]:
        assert len(read(tmp_path / name, content.replace(",", separator), quoting=False)) == 3
        assert len(read(tmp_path / name, quoting=True)) == 1


def test_one_column_and_another_encoding(tmp_path):
    content = 'Text\nWell, yes; né\n"Two\nlines"\n'
    for encoding in ("utf-16", "cp1252"):
        rows = read(tmp_path / "a.csv", content.encode(encoding), encoding=encoding)
        assert [row["text"] for row in rows] == ["Well, yes; né", "Two\nlines"]


def test_number_formats_and_merged_cells(tmp_path):
    shown = {
        "33%": (1 / 3, "0%"),
        "July 1969": (datetime.date(1969, 7, 1), "mmmm yyyy"),
        "12%": (12, '0"%"'),
        "-7.00": (-7, "#,##0.00_);(#,##0.00)"),
        "4:30": (datetime.time(4, 30), "h:mm"),
        "30:00": (datetime.timedelta(hours=30), "[h]:mm"),
        "1969-07-20": (datetime.date(1969, 7, 20), "mm-dd-yy"),
        123456789012345: (123456789012345, "General"),
    }
    book = workbook(tmp_path / "a.xlsx", data=[["text", "label"], *([value] for value, _ in shown.values())])
    for row, (_, number_format) in enumerate(shown.values(), 2):
        book["data"].cell(row, 1).number_format = number_format
    book["data"]["B2"] = "shared"
    book["data"].merge_cells("B2:B3")
    book.save(tmp_path / "a.xlsx")
    rows = read(tmp_path / "a.xlsx")
    assert [row["text"] for row in rows] == list(shown)
    assert [row["label"] for row in rows[:3]] == ["shared", "shared", ""]


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    path, values = tmp_path / "a.xlsx", [0.1 + 0.2, 0.25, 501, datetime.date(1969, 7, 20), " a_x000D_\nb "]
    rows = [["Title"], [], [None, "Text", "Label"], *([None, value, True] for value in values)]
    book = workbook(path, notes=[["Read me"]], data=rows)
    book["data"]["B5"].number_format, book["data"]["B6"].number_format = "0%", "00000"
    book.save(path)
    assert [row["text"] for row in read(path)] == [0.3, "25%", "00501", "1969-07-20", "a\nb"]
    assert records(path)[0].where == f"{path}, sheet data, row 4"

    workbook(path, one=[["text", "label"], ["=1+1", 1]], two=[["text", "label"], ["a", "#N/A"]])
    for split, message in [(None, "among one, two"), ("one", "A2 holds a formula"), ("two", "B2 holds #N/A")]:
        with pytest.raises(InvalidInput, match=message):
            read(path, split=split)


@pytest.mark.parametrize(
    "cell",
    [
        {"Text": ["it's", "b"], "start": [1, 2]},
        [{"text": "it's"}, {"text": "b"}],
        json.dumps({"text": ["it's", "b"]}),
        str({"text": ["it's", "b"], "ok": None}),
        str({"text": np.array(["it's", "b"], dtype=object), "start": np.array([1, -2], dtype=np.int32)}),
        str(np.array([{"text": "it's"}, {"text": np.str_("b")}])),
    ],
)
def test_a_dotted_path_reaches_into_a_cell_however_it_was_saved(cell):
    record = Record("here", [("Answers", cell), ("flat.name", 5)])
    assert (record.get("answers.text"), record.get("flat.name")) == (["it's", "b"], 5)
    assert record.get("answers.other") is MISSING


@pytest.mark.parametrize(
    "text", ["[a, b]", "{1, 2}", "['a' ... 'z']", "[__import__('os')]", "[" * 9999 + "]", "(1, 2)"]
)
def test_text_that_only_looks_nested_stays_text(text):
    assert nested(text) == text
