import json
import pickle
import resource
import shutil
from collections import namedtuple

import pytest

from lasttoken.core.errors import Conflict, InvalidInput, TooLarge
from lasttoken.corpus.packed import PackedDataset
from lasttoken.pipelines.context import Watcher
from tests.support.corpora import DELIMITER, contents, prose

DOCUMENTS = [prose(seed, 1500 if seed == 9 else 40) for seed in range(20)]
pytestmark = pytest.mark.usefixtures("small_batches")
both_formats = pytest.mark.parametrize("output_format", ["pt", "packed"])


class Interrupter(Watcher):
    def __init__(self, batches):
        self.left = batches

    def progress(self, *_):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


@pytest.fixture
def undisturbed(run, tmp_path, output_format):
    run(DOCUMENTS, format=output_format, output_prefix=tmp_path / "undisturbed" / "data")
    return contents(tmp_path / "undisturbed")


@both_formats
def test_a_run_stopped_again_and_again_ends_as_an_undisturbed_one(run, prefix, undisturbed, output_format):
    stops = 0
    while stops < 20:
        try:
            run(format=output_format, resume=True, watcher=Interrupter(5))
            break
        except KeyboardInterrupt:
            stops += 1
    assert 2 <= stops < 20
    assert contents(prefix.parent) == undisturbed
    run(format=output_format, resume=True)
    assert contents(prefix.parent) == undisturbed


@both_formats
def test_a_bad_byte_keeps_finished_work_and_resumes_once_mended(run, prefix, tmp_path, undisturbed, output_format):
    corpus = tmp_path / "corpus.txt"
    clean = corpus.read_bytes()
    position = clean.rindex(DELIMITER.encode())
    corpus.write_bytes(clean[:position] + b"\xff" + clean[position:])
    with pytest.raises(InvalidInput, match=rf"corpus.txt, line \d+, byte {position}: not UTF-8"):
        run(format=output_format)
    kept = contents(prefix.parent)
    assert len(kept) >= 2
    assert all(undisturbed[name.removesuffix(".part")].startswith(data) for name, data in kept.items())

    corpus.write_bytes(clean)
    first_shard = [path.stat().st_mtime_ns for path in prefix.parent.glob("data_0.pt")]
    run(format=output_format, resume=True)
    assert contents(prefix.parent) == undisturbed
    assert [path.stat().st_mtime_ns for path in prefix.parent.glob("data_0.pt")] == first_shard


@both_formats
def test_a_write_that_the_system_refuses_fails_clearly_and_resumes(run, prefix, undisturbed, output_format):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, before[1]))
    try:
        with pytest.raises(TooLarge, match="The disk is full"):
            run(format=output_format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    run(format=output_format, resume=True)
    assert contents(prefix.parent) == undisturbed


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: (folder / "corpus.txt").write_text(DELIMITER.join(["x", *DOCUMENTS])), "has changed"),
        (lambda folder: (folder / "corpus.txt").write_text(DOCUMENTS[0]), "shorter"),
        (lambda folder: (folder / "out/data_1.pt").unlink(), "missing"),
        (lambda folder: (folder / "out/data.manifest.json").unlink(), "no manifest"),
        (lambda folder: {"overlap_size": 3}, "another overlap_size"),
    ],
)
def test_resume_never_mixes_two_runs(run, prefix, tmp_path, change, reason):
    run(DOCUMENTS)
    settings = changed if isinstance(changed := change(tmp_path), dict) else {}
    before = contents(prefix.parent)
    with pytest.raises(Conflict, match=reason):
        run(resume=True, **settings)
    assert contents(prefix.parent) == before

    run(resume=True, overwrite=True, **settings)
    run(output_prefix=tmp_path / "fresh" / "data", **settings)
    assert contents(prefix.parent) == contents(tmp_path / "fresh")


def test_an_existing_output_stays_unless_a_sound_run_replaces_it(run, prefix):
    prefix.parent.mkdir()
    (prefix.parent / "data_7.pt").write_bytes(b"earlier")
    with pytest.raises(Conflict, match=r"data_7\.pt exists already"):
        run(["a cat"])
    with pytest.raises(InvalidInput, match="holds no text"):
        run([" ", "\n"], overwrite=True)
    assert contents(prefix.parent) == {"data_7.pt": b"earlier"}


def test_output_inside_the_input_folder_is_not_read_back(run, tmp_path):
    first = run(DOCUMENTS, input_file=tmp_path).report
    assert run(input_file=tmp_path, overwrite=True).report == first


def test_output_that_cannot_fit_is_refused_before_writing(run, prefix, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**6))
    with pytest.raises(TooLarge, match=r"about \d.\d MB, and the disk has room for 1.0 MB.*packed"):
        run(DOCUMENTS, max_length=8192)
    assert not prefix.parent.exists()
    assert run(max_length=8192, format="packed").report["output_bytes"] < 10**6


def test_the_packed_dataset_refuses_what_it_cannot_trust(run, prefix):
    with pytest.raises(KeyboardInterrupt):
        run(DOCUMENTS, format="packed", watcher=Interrupter(1))
    with pytest.raises(InvalidInput, match="not finished"):
        PackedDataset(prefix)
    ids, _, manifest = run(format="packed", resume=True).outputs
    dataset = PackedDataset(prefix)
    assert pickle.loads(pickle.dumps(dataset))[-1]["labels"].equal(dataset[len(dataset) - 1]["labels"])
    assert len(pickle.dumps(dataset)) < ids.stat().st_size

    ids.write_bytes(b"\0\0")
    with pytest.raises(InvalidInput, match="bytes that the manifest lists"):
        PackedDataset(prefix)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(InvalidInput, match="version 2"):
        PackedDataset(prefix)
