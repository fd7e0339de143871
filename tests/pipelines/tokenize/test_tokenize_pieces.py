"""Cutting text into words, or a long document into pieces, never changes an id."""

import random
import tracemalloc

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from lasttoken.core.errors import TooLarge
from lasttoken.corpus import batches
from lasttoken.corpus.documents import Corpus
from lasttoken.corpus.encoder import Encoder, TextPiece
from lasttoken.corpus.words import SAFE_PATTERNS
from lasttoken.pipelines.tokenize.settings import TokenizeSettings
from tests.support.corpora import DELIMITER, prose, small_tokenizer, wrapped
from tests.support.models import SMOL

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
AWKWARD = ["<think>", "<word edge>", "</s>", "<|endoftext|>", "\r\n", "\x1c", "\x85", "\u2028", "\0", "<\u0338", "?!"]


def encoder_for(tokenizer):
    return Encoder(tokenizer, TokenizeSettings(input_file="unused"))


def assert_equals_stock(tokenizer, encoder):
    documents = [prose(seed, 150, AWKWARD) for seed in range(20)]
    tokens = encoder.encode([TextPiece(document.encode(), True, True) for document in documents])
    ours = [ids.tolist() for ids in np.split(tokens.ids, tokens.document_ends[:-1])]
    assert ours == [wrapped(tokenizer, document) for document in documents]


@pytest.mark.parametrize("name", [SMOL, None, LLAMA_3, *SAFE_PATTERNS], ids=lambda name: str(name)[:12])
def test_encoding_by_word_equals_stock(name):
    tokenizer = AutoTokenizer.from_pretrained(name) if name == SMOL else small_tokenizer(pattern=name)
    tokenizer.add_tokens(["<think>", "  "])
    encoder = encoder_for(tokenizer)
    assert encoder.by_word
    assert_equals_stock(tokenizer, encoder)


@pytest.mark.parametrize(
    ("family", "pattern", "added"),
    [
        ("spaces", None, []),
        ("unigram", None, []),
        ("bytes", r"[\w ]+|\W", []),
        ("bytes", None, ["the cat"]),
        ("bytes", None, [AddedToken("<think>", rstrip=True)]),
    ],
)
def test_other_tokenizers_encode_whole_documents(family, pattern, added):
    tokenizer = small_tokenizer(family, pattern)
    tokenizer.add_tokens(added)
    encoder = encoder_for(tokenizer)
    assert not encoder.by_word
    assert_equals_stock(tokenizer, encoder)


@pytest.mark.parametrize(("family", "pattern"), [("bytes", LLAMA_3), ("spaces", None), ("unigram", None)])
def test_pieces_of_a_huge_document_equal_one_encode(tmp_path, monkeypatch, family, pattern):
    monkeypatch.setattr(batches, "PIECE_CHARACTERS", 900)
    no_spaces = "".join(random.Random(0).choices("thecat東京", k=6000))
    document = "\n " + prose(1, 1500) + no_spaces + "-" * 2501 + "0" * 2501 + " " * 2501 + prose(2, 700) + " " * 4000
    (tmp_path / "huge.txt").write_text(document)
    tokenizer = small_tokenizer(family, pattern)
    encoder = encoder_for(tokenizer)

    (batch,) = batches.read_batches(Corpus([tmp_path / "huge.txt"], DELIMITER), encoder, batches.TextRange())
    assert len(batch.pieces) > 5
    assert any(piece.lead for piece in batch.pieces)
    assert encoder.encode(batch.pieces).ids.tolist() == wrapped(tokenizer, document)


def test_a_file_with_no_delimiter_is_never_held_whole(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 2**16)
    (tmp_path / "huge.txt").write_text((prose(1, 2000) + " ") * 1500)
    corpus, encoder = Corpus([tmp_path / "huge.txt"], DELIMITER), encoder_for(tokenizer)
    tracemalloc.start()
    read = sum(
        len(piece.text)
        for batch in batches.read_batches(corpus, encoder, batches.TextRange())
        for piece in batch.pieces
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert read == corpus.total_bytes - 1 > 15e6
    assert peak < 4e6


def test_text_that_cannot_be_cut_is_refused_at_the_limit(run, monkeypatch, small_batches):
    monkeypatch.setattr(batches, "MAX_PIECE_CHARACTERS", 600)
    with pytest.raises(TooLarge, match=r"corpus.txt: over 600 characters in a row .* '-----"):
        run(["-" * 9000])
