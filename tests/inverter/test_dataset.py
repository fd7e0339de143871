import os
import re

import pytest
import torch

from lasttoken.core.errors import InvalidInput
from lasttoken.inverter import dataset
from lasttoken.inverter.books import read_books
from lasttoken.inverter.dataset import EmbeddingInversionDataset, create_dataloaders
from lasttoken.model.text import load_tokenizer
from tests.support.models import GPT2


@pytest.fixture(scope="module")
def tokenizer():
    """Has no pad token."""
    return load_tokenizer(GPT2)


def book(number=0, chunks=5, **changes):
    texts = [f"book {number} chunk {chunk}" for chunk in range(chunks)]
    return {"chunks_text": texts, "embeddings": torch.full((chunks, 4), float(number)).half()} | changes


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "books.pt")
        return tmp_path / "books.pt"

    return save


def test_padding_comes_from_the_length_even_where_the_text_holds_the_pad_token(saved, tokenizer):
    texts = ["a<|endoftext|>b", "one two three four five six seven"]
    data = EmbeddingInversionDataset(saved([book(chunks=2, chunks_text=texts), book()]), tokenizer, max_seq_len=5)
    end = tokenizer.eos_token_id

    assert data[0]["token_ids"].tolist() == [64, end, 65, end, end]
    assert data[0]["padding_mask"].tolist() == [False, False, False, True, True]
    assert tokenizer.decode(data[1]["token_ids"]) == "one two three four five"
    assert not data[1]["padding_mask"].any()
    dtypes = {name: value.dtype for name, value in data[0].items()}
    assert dtypes == {"token_ids": torch.int64, "embedding": torch.float32, "padding_mask": torch.bool}
    assert tokenizer.pad_token is None


@pytest.mark.parametrize(("val_split", "held_out"), [(0, {9}), (0.01, {9}), (0.3, {7, 8, 9}), (0.99, {*range(1, 10)})])
def test_the_split_is_by_book_and_neither_side_is_empty(saved, tokenizer, val_split, held_out):
    path = saved([book(number) for number in range(10)])
    train, validation = (EmbeddingInversionDataset(path, tokenizer, 8, val, val_split) for val in (False, True))

    assert {int(item["embedding"][0]) for item in validation} == held_out
    assert {int(item["embedding"][0]) for item in train} == set(range(10)) - held_out
    assert len(train) + len(validation) == 50
    with pytest.raises(IndexError):
        train[len(train)]


def test_one_book_cannot_be_split(saved, tokenizer):
    with pytest.raises(InvalidInput, match="a book each"):
        EmbeddingInversionDataset(saved([book()]), tokenizer)


def test_texts_are_tokenized_once(saved, tokenizer):
    class Counting:
        pad_token_id, eos_token_id, calls = None, 0, 0

        def __call__(self, *texts, **options):
            self.calls += 1
            return tokenizer(*texts, **options)

    counting = Counting()
    assert len(list(EmbeddingInversionDataset(saved([book(), book(1)]), counting))) == 5
    assert counting.calls == 1


@pytest.mark.parametrize("key", ["encoder_model", "encoder_model_name"])
def test_loaders_shuffle_and_drop_a_partial_batch_only_in_training(saved, tokenizer, monkeypatch, key):
    loads = []
    monkeypatch.setattr(dataset, "load_tokenizer", lambda name, **options: loads.append((name, options)) or tokenizer)
    config = {
        "data": {"data_dir": str(saved([book(0, 30), book(1, 6)])), "val_split": 0.1},
        "training": {"batch_size": 4, "num_workers": 0, "lr": 1e-4},
        "model": {key: GPT2, "max_seq_len": 6},
    }
    train, validation = create_dataloaders(config)

    def ids(loader):
        return [batch["token_ids"].tolist() for batch in loader]

    assert [batch["token_ids"].shape for batch in train] == [(4, 6)] * 7
    assert [len(batch) for batch in ids(validation)] == [4, 2]
    assert ids(train) != ids(train) and ids(validation) == ids(validation)
    assert loads == [(GPT2, {"trust_remote_code": False})]

    with pytest.raises(InvalidInput, match="batch_size is 31, but there are only 30"):
        create_dataloaders(config | {"training": {"batch_size": 31}})


def test_a_file_that_would_run_code_is_refused_without_running_it(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InvalidInput, match="could run code"):
        read_books(saved([book(), MakesAFolder()]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (book(embeddings=torch.zeros(4, 4)), "5 chunks but 4 embeddings"),
        (book(embeddings=torch.zeros(5, 3)), "3 wide, and those of book 1 are 4"),
        (book(embeddings=[torch.zeros(4), torch.zeros(3)]), "one floating-point tensor"),
        (book(embeddings=torch.zeros(5)), "one floating-point tensor"),
        (book(embeddings=torch.tensor([[0.0] * 4] * 4 + [[torch.inf] * 4])), "chunk 5 is not finite"),
        (book(chunks_text=[1, 2, 3, 4, 5]), "strings"),
        (book(chunks_text=["a", "", "c", "d", "e"]), "chunk 2 is empty"),
        ({"chunks_text": ["a"]}, "chunks_text and embeddings"),
        (book(origin={"model": "other", "fingerprint": "f00"}), "embedded by other"),
        (book(version=2), "format version 2"),
    ],
)
def test_a_bad_book_is_refused_by_number_and_cause(saved, second, cause):
    with pytest.raises(InvalidInput, match=f"book 2: .*{re.escape(cause)}"):
        read_books(saved([book(), second]))


def test_other_files_are_refused(saved, tmp_path):
    with pytest.raises(InvalidInput, match="list of books"):
        read_books(saved(book()))
    path = saved([book()])
    for content in (path.read_bytes()[:-30], b"", b"just some text"):
        path.write_bytes(content)
        with pytest.raises(InvalidInput, match=r"not a \.pt file"):
            read_books(path)
    with pytest.raises(InvalidInput, match="is not a file"):
        read_books(tmp_path)
