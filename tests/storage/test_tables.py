import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lasttoken.errors import InvalidInput
from lasttoken.storage import tables

CLEAN = [{"text": 'Né, "quoted";\nnext', "label": "1"}, {"text": "plain", "label": "0"}]
CELL = '"Né, ""quoted"";\nnext"'
JSONL = '{"text": "Né, \\"quoted\\";\\nnext", "label": "1"}\n{"text": "plain", "label": "0", "other": NaN}\n'


def read(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.cells for record in tables.read_table(path, ["text", "label"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", f"text,label\n{CELL},1\nplain,0\n"),
        ("windows.CSV", f"\ufefftext,label\n{CELL},1\nplain,0".replace("\n", "\r\n")),
        ("excel.csv", f"sep=;\nText;LABEL ;;\n{CELL};1;;\n;;;\n\nplain;0;;\n"),
        ("titled.csv", f'My text, "labelled\n\nnote,text, label\nx,{CELL}, 1\n,plain ,0\n'),
        ("joined.tsv", f"text\tlabel\n{CELL}\t1\ntext\tlabel\nplain\t0\n"),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == CLEAN


def test_parquet(tmp_path):
    rows = [{"Text": row["text"], "label": row["label"], "other": b"x"} for row in CLEAN]
    pq.write_table(pa.Table.from_pylist([rows[0], {}, rows[1]]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == CLEAN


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
        ("a.jsonl", "[1]\n", "line 1: .* not a list"),
        ("a.jsonl", "[" * 100_000, "line 1: each line"),
        ("a.jsonl", "x" * (tables.MAX_ROW_CHARACTERS + 1), "line 1: longer than the limit"),
        ("a.parquet", "text,label\n", "not readable as Parquet"),
        ("a.xlsx", "", "ends in one of .jsonl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_with_the_place(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path / name, content)
