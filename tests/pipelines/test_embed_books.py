import json

import pytest
import torch

from lasttoken.core.errors import Conflict, InvalidInput, TooLarge
from lasttoken.inverter import texts
from lasttoken.inverter.books import read_books
from lasttoken.model.text import load_tokenizer
from lasttoken.pipelines.context import Context, Watcher
from lasttoken.pipelines.kinds import embed_books, train_inverter
from tests.support.models import GPT2
from tests.support.stock import Stock

BOOKS = {
    "a.txt": "The tide went out at noon, and the boats lay\non their sides like tired animals.\n\nNobody came.",
    "b.TXT": "Señora Müller sent 🦩🦩🦩 from 東京 on 3 May, without a word of explanation.",
    "shelf/c.md": "# Notes\n\nWind from the west. Rain later, perhaps; the glass is falling.",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in BOOKS.items():
        (tmp_path / "books" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "books" / name).write_text(text, "utf-8")
    (tmp_path / "books/cover.jpg").write_bytes(b"\xff\xd8\xff")
    return tmp_path / "books"


@pytest.fixture
def embed(folder, tiny_llama, tmp_path):
    def run(**settings):
        return embed_books(
            books=folder, output=tmp_path / "books.pt", model=str(tiny_llama), dtype="float32", **settings
        )

    return run


def test_each_chunk_gets_its_own_stock_state_and_the_file_trains_an_inverter(embed, tiny_llama, tmp_path):
    result = embed(chunk_tokens=5)
    stock = Stock.of(str(tiny_llama))
    books = torch.load(tmp_path / "books.pt", weights_only=True)

    assert {book["name"]: "".join(book["chunks_text"]) for book in books} == {
        name: " ".join(text.split()) for name, text in BOOKS.items()
    }
    assert {len(stock.tokenizer(chunk)["input_ids"]) for chunk in books[0]["chunks_text"][:-1]} == {5}
    for book in books:
        expected = [stock.states(stock.tokenizer(chunk)["input_ids"])[-1][-1] for chunk in book["chunks_text"]]
        assert (book["embeddings"] - torch.stack(expected)).abs().max() <= 1e-3

    train_inverter(dataset=result.outputs[0], output=tmp_path / "inverter", width=32, num_epochs=1)
    report = json.loads((tmp_path / "inverter/report.json").read_text())
    assert (report["fingerprint"], len(report["test"]["accuracy_from_end"])) == (result.report["fingerprint"], 5)


def test_a_stopped_run_resumes_without_embedding_anything_twice(embed, folder, tmp_path, monkeypatch):
    class StopsEarly(Watcher):
        def progress(self, done, total, unit):
            if done:
                raise KeyboardInterrupt

    (folder / "long.txt").write_text(" ".join(f"w{number}" for number in range(200)))
    with pytest.raises(KeyboardInterrupt):
        embed(chunk_tokens=2, watcher=StopsEarly())
    assert not (tmp_path / "books.pt").exists()

    sent, predict = [], Context.predict
    monkeypatch.setattr(Context, "predict", lambda self, body: sent.append(body["inputs"]) or predict(self, body))
    total = embed(chunk_tokens=2, resume=True).report["chunks"]

    assert sum(map(len, sent[1:])) <= total - 256
    assert sum(len(book.embeddings) for book in read_books(tmp_path / "books.pt")) == total
    assert {path.name for path in tmp_path.iterdir()} == {"books", "books.pt"}
    with pytest.raises(Conflict, match="other books, settings or model"):
        embed(chunk_tokens=3, resume=True)


def test_another_models_tokenizer_is_refused(embed):
    with pytest.raises(InvalidInput, match="is not that of the model"):
        embed(tokenizer=GPT2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \r\n", "holds no text"),
        ("café".encode("cp1252"), "not UTF-8 text"),
        ("text".encode("utf-16-le"), "NUL bytes"),
        (BOOKS["a.txt"].encode(), r"a\.txt and d\.txt hold the same text"),
    ],
)
def test_a_bad_book_is_refused_by_name(embed, folder, content, cause):
    (folder / "d.txt").write_bytes(content)
    with pytest.raises(InvalidInput, match=cause) as refusal:
        embed()
    assert "d.txt" in str(refusal.value)


def test_an_oversized_book_is_refused_unread(embed, folder):
    with (folder / "d.txt").open("wb") as file:
        file.truncate(texts.MAX_BOOK_BYTES + 1)
    with pytest.raises(TooLarge, match="split it"):
        embed()


def test_a_book_saved_on_windows_reads_the_same(folder):
    (folder / "windows.txt").write_text(f"\n{BOOKS['a.txt']}  \n\n", "utf-8-sig", newline="\r\n")
    assert texts.read_book(folder / "windows.txt") == texts.read_book(folder / "a.txt")


def test_a_capped_book_is_sampled_from_end_to_end(tiny_llama):
    chunks = texts.cut("a b c d e f g h", load_tokenizer(str(tiny_llama)), 1)
    assert texts.spread(chunks, 4) == ["a", " c", " e", " g"]
    assert texts.spread(chunks, 99) == texts.spread(chunks, None) == chunks
