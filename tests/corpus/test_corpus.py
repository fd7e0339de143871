import codecs
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lasttoken.core.errors import InvalidInput, TooLarge
from lasttoken.corpus import documents as corpus
from lasttoken.corpus.documents import DELIMITER, stream_docs

DOCUMENTS = ["First line\nsecond line", "東京 🙂 <|end_of", "a\u2028b"]
TEXT = f"\n{DELIMITER}\n".join(["", *DOCUMENTS, " "]).encode()
JSONL = "".join(json.dumps({"n": float("nan"), "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("block_bytes", [1, 2, 7, 16, 2**16])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.txt", TEXT),
        ("windows.TXT", codecs.BOM_UTF8 + TEXT.replace(b"\n", b"\r\n")),
        ("two-members.txt.gz", gzip.compress(TEXT[:30]) + gzip.compress(TEXT[30:])),
        ("rows.jsonl", JSONL.rstrip()),
        ("windows.JSONL", codecs.BOM_UTF8 + JSONL.replace(b"\n", b"\r\n \r\n").replace(b'"text"', b'"Text"')),
        ("rows.json.gz", gzip.compress(JSONL)),
        ("two-frames.txt.zst", zstd(TEXT[:30]) + zstd(TEXT[30:])),
        ("rows.jsonl.ZST", zstd(JSONL)),
        ("rows.parquet", parquet(n=[1, 2, 3], Text=DOCUMENTS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_documents_however_saved_and_read(tmp_path, monkeypatch, block_bytes, name, data):
    monkeypatch.setattr(corpus, "BLOCK_BYTES", block_bytes)
    (tmp_path / name).write_bytes(data)
    assert list(stream_docs(tmp_path / name)) == DOCUMENTS


def test_a_folder_or_glob_is_read_in_name_order_without_hidden_files(tmp_path):
    folder = tmp_path / "books [old]"
    (folder / "c").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "c/d.md", ".DS_Store"):
        (folder / name).write_text(f"{name}\r\n\r\nend")
    assert list(stream_docs(folder, "\n\n")) == ["a.txt", "end", "b.txt", "end", "c/d.md", "end"]
    assert list(stream_docs(folder / "*.txt")) == ["a.txt\n\nend", "b.txt\n\nend"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("latin.txt", codecs.BOM_UTF8 + b"ok\ncaf\xe9 au lait", "line 2, byte 9: not UTF-8"),
        ("far.txt", b"ok\n" * 50_000 + b"\xff", "line 50001, byte 150000: not UTF-8"),
        ("cut.txt", "é".encode()[:1], "line 1, byte 0: not UTF-8"),
        ("wide.txt", "text".encode("utf-16"), "line 1, byte 0: not UTF-8"),
        ("cut.txt.gz", gzip.compress(TEXT)[:-9], r"near byte \d+: damaged gzip"),
        ("cut.txt.zst", zstd(TEXT)[:-9], r"near byte \d+: damaged zstd"),
        ("cut.parquet", parquet(text=DOCUMENTS)[:-9], "after row 0: not readable as Parquet"),
        ("null.parquet", parquet(text=["a", None]), "row 2: 'text' must be a string, got null"),
        ("title.jsonl", b"My corpus\n" + JSONL, "line 1: not JSON"),
        ("list.json", b'[{"text": "a"}]', "line 1: not a JSON object"),
        ("deep.jsonl", b"[" * 100_000, "line 1: not JSON"),
        ("other.jsonl", JSONL + b'\n{"body": "a"}', r"line 5: no key 'text' among \['body'\]"),
        ("null.jsonl", b'{"text": null}', "line 1: 'text' must be a string, got null"),
        ("half.jsonl", b'{"text": "a\\ud800"}', "line 1: a lone surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_file_and_position(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidInput, match=f"{name}, {message}"):
        list(stream_docs(tmp_path / name))


def test_a_row_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_ROW_CHARACTERS", 10)
    (tmp_path / "rows.jsonl").write_bytes(JSONL)
    with pytest.raises(TooLarge, match="line 1: longer than the limit of 10"):
        list(stream_docs(tmp_path / "rows.jsonl"))
