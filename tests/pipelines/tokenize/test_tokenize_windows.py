import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lasttoken.core.errors import InvalidInput
from lasttoken.core.files import checksum
from lasttoken.corpus.packed import PackedDataset
from lasttoken.pipelines.tokenize.function import tokenize_with_overlap
from tests.support.corpora import DELIMITER, contents, load_shards, prose, small_tokenizer, wrapped
from tests.support.models import SMOL

DOCUMENTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff"), max_size=60) | st.builds(
    prose, st.integers(0, 99), st.sampled_from([3, 40, 900])
)


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.lists(DOCUMENTS, max_size=5), st.integers(1, 40), st.integers(0, 39), st.integers(100, 400))
def test_labels_rebuild_each_document(run, prefix, tokenizer, small_batches, documents, stride, overlap, chunk_size):
    documents = [*documents, "the end"]
    shape = {"max_length": stride + overlap, "overlap_size": overlap, "chunk_size": chunk_size, "overwrite": True}
    report = run(documents, **shape).report
    inputs, labels = load_shards(prefix)

    rebuilt = []
    for row, labelled in zip(inputs, labels, strict=True):
        kept = [label for label in labelled if label != -100]
        assert kept, "a window that adds nothing"
        assert all(label in (token, -100) for token, label in zip(row, labelled, strict=True))
        if kept[0] == tokenizer.bos_token_id:
            rebuilt.append(kept)
        else:
            assert row[:overlap] == rebuilt[-1][len(rebuilt[-1]) - overlap :]
            rebuilt[-1] += kept
    assert rebuilt == [wrapped(tokenizer, document) for document in documents if document.strip()]
    assert (report["documents"], report["tokens"]) == (len(rebuilt), sum(map(len, rebuilt)))

    run(**shape, format="packed")
    packed = list(PackedDataset(prefix))
    assert [[row[key].tolist() for row in packed] for key in ("input_ids", "labels")] == [inputs, labels]
    assert report["windows"] == len(inputs)


def test_a_real_model_gives_the_format_that_training_code_reads(tmp_path):
    """SmolLM2 pads with its end token, and its markers are not those of the text."""
    stock = AutoTokenizer.from_pretrained(SMOL)
    (tmp_path / "corpus.txt").write_text(f" one two three four five six seven \n{DELIMITER}{DELIMITER}<|im_end|>")
    tokenize_with_overlap(tmp_path / "corpus.txt", SMOL, 2, 6, 2, tmp_path / "data")

    a, b, c, d, e, f, g = stock.encode("one two three four five six seven")
    first = torch.load(tmp_path / "data_0.pt", weights_only=True)
    assert {key: value.dtype for key, value in first.items()} == {"input_ids": torch.int64, "labels": torch.int64}
    assert first["input_ids"].tolist() == [[1, a, b, c, d, e], [d, e, f, g, 2, 2]]
    assert first["labels"].tolist() == [[1, a, b, c, d, e], [-100, -100, f, g, 2, -100]]
    rest = [label for row in load_shards(tmp_path / "data")[1][2:] for label in row if label != -100]
    assert stock.decode(rest[1:-1]) == "<|im_end|>"
    assert rest.count(2) == 1


@pytest.mark.parametrize(("length", "windows"), [(3, 1), (16, 1), (17, 2), (28, 2), (29, 3)])
def test_no_window_is_redundant_and_no_tail_is_lost(run, prefix, tokenizer, length, windows):
    document = "q" * (length - 2)
    run([document])
    _, labels = load_shards(prefix)
    assert len(labels) == windows
    assert [label for row in labels for label in row if label != -100] == wrapped(tokenizer, document)


def test_label_overlap_labels_both_windows(run, prefix, tokenizer):
    ids = wrapped(tokenizer, "q" * 20)
    run(["q" * 20], label_overlap=True)
    assert load_shards(prefix)[1] == [ids[:16], ids[12:] + [-100] * 6]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"overlap_size": 16}, r"overlap_size \(16\) must be smaller than max_length \(16\)"),
        ({"output_prefix": "out/"}, "must end in a name"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"delimiter": ""}, "delimiter"),
        ({"max_lenght": 5}, "max_lenght: unknown field"),
        ({"input_file": "absent.txt"}, "No file matches .*absent.txt"),
        ({"eos_token": "<absent>"}, "'<absent>' is not a token"),
        ({"model_id": "."}, "holds no tokenizer"),
        ({"output_prefix": "corpus.txt/data"}, "corpus.txt is a file"),
    ],
)
def test_bad_settings_write_nothing(run, prefix, tmp_path, monkeypatch, bad, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match=message):
        run(["a cat"], **bad)
    assert not prefix.parent.exists()


def test_markers_can_be_missing_or_overridden(run, prefix, tmp_path, tokenizer):
    small_tokenizer(bos_token=None).save_pretrained(tmp_path / "bare")
    q = tokenizer.convert_tokens_to_ids("q")
    for chosen, expected in [
        ({"model_id": str(tmp_path / "bare")}, [q, 1, -100]),
        ({"bos_token": "</s>", "eos_token": "<s>"}, [1, q, 0]),
        ({"bos_token": ""}, [q, 1, -100]),
    ]:
        run(["q"], max_length=3, overlap_size=0, overwrite=True, **chosen)
        assert load_shards(prefix)[1] == [expected]


def test_special_token_text_stays_text_unless_asked(run, prefix):
    for parse, end_tokens in [(False, 1), (True, 2)]:
        run(["a</s>b"], parse_special_tokens=parse, overwrite=True)
        assert load_shards(prefix)[1][0].count(1) == end_tokens


def test_truncation_saved_with_a_tokenizer_cuts_nothing(run, tmp_path):
    cutting = small_tokenizer("spaces")
    expected = len(wrapped(cutting, prose(1, 50)))
    cutting.backend_tokenizer.enable_truncation(5)
    cutting.save_pretrained(tmp_path / "cutting")
    assert run([prose(1, 50)], model_id=str(tmp_path / "cutting")).report["tokens"] == expected


@pytest.mark.parametrize("output_format", ["pt", "packed"])
def test_the_worker_count_changes_no_byte(run, prefix, small_batches, output_format):
    run([prose(seed, 10 + seed * 7) for seed in range(30)], format=output_format, workers=1)
    alone = contents(prefix.parent)
    run(format=output_format, workers=5, overwrite=True)
    assert contents(prefix.parent) == alone


def test_the_manifest_lists_exactly_this_runs_shards(run, prefix):
    run([prose(1, 200)], chunk_size=2)
    (prefix.parent / "data_notes.pt").write_text("someone else's")
    result = run([prose(1, 20)], chunk_size=2, overwrite=True)

    listed = json.loads(result.outputs[-1].read_text())["files"]
    assert {entry["name"]: entry["sha256"] for entry in listed} == {
        path.name: checksum(path) for path in prefix.parent.glob("data_[0-9]*.pt")
    }
    assert [entry["name"] for entry in listed] == [f"data_{index}.pt" for index in range(len(listed))]
    assert (prefix.parent / "data_notes.pt").exists()
