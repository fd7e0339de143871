import pytest

from lasttoken.corpus import batches
from lasttoken.corpus import documents as corpus
from lasttoken.pipelines.kinds import tokenize
from tests.support.corpora import DELIMITER, small_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="session")
def tokenizer_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def small_batches(monkeypatch):
    """A few kilobytes then cross as many seams and batch borders as gigabytes do."""
    monkeypatch.setattr(batches, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(batches, "BATCH_BYTES", 700)
    monkeypatch.setattr(corpus, "BLOCK_BYTES", 256)


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "out" / "data"


@pytest.fixture
def run(tmp_path, prefix, tokenizer_folder):
    """Tokenizes `corpus.txt`, after writing the documents to it if there are any."""

    def run(documents=None, **settings):
        file = tmp_path / "corpus.txt"
        if documents is not None:
            file.write_text(DELIMITER.join(documents))
        paths = {"input_file": file, "model_id": tokenizer_folder, "output_prefix": prefix}
        return tokenize(**paths | {"max_length": 16, "overlap_size": 4, "chunk_size": 50} | settings)

    return run
