"""What users stored with a release opens whole.

Each folder of `../shared/released` holds a data directory that a release wrote, and what it read there.
"""

import json
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import lasttoken
from lasttoken.inverter.books import read_books
from lasttoken.store.states import ROWS, layer_file
from lasttoken.training import checkpoints
from tests.support.admin import AdminClient
from tests.support.servers import serve

RELEASES = sorted(Path(__file__).parents[2].glob("shared/released/*"))
pytestmark = pytest.mark.skipif(not RELEASES, reason="the releases' data directories are not in ../shared/released")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def expected(release):
    return json.loads((release / "expected.json").read_bytes())


@pytest.fixture(scope="module")
def data(release, tmp_path_factory):
    """A copy, since opening it may migrate it."""
    copy = shutil.copytree(release / "data", tmp_path_factory.mktemp("released") / "data")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o700)
    return copy


@pytest.fixture(scope="module")
def server(data):
    with serve("--dtype", "float32", "--data-dir", data) as running:
        yield running


def test_the_store_and_its_verifier_give_the_same_numbers(data, expected):
    store, verifier = lasttoken.StateStore(data / "store"), lasttoken.Verifier.load(data / "verifiers" / "grammar")
    for name in (ROWS, *map(layer_file, store.layers)):
        store.verify(name)
    assert len(store.samples) == expected["store_rows"]
    assert store.layer(15).sum(dtype=np.float64) == pytest.approx(expected["store_layer_15_sum"])
    assert verifier.score(store.layer(verifier.layer)[:4]) == pytest.approx(expected["stored_scores"], abs=1e-5)


def test_shards_books_the_inverter_and_checkpoints_open(data, expected):
    first_ids = expected["packed_first_ids"]
    assert lasttoken.PackedDataset(data / "flat").ids[: len(first_ids)].tolist() == first_ids
    assert torch.load(data / "padded_0.pt", weights_only=True)["input_ids"][0, : len(first_ids)].tolist() == first_ids
    books = read_books(data / "books.pt")
    assert sum(len(book.chunks_text) for book in books) == expected["book_chunks"]
    assert len(lasttoken.Inverter.load(data / "inverter").invert(books[0].embeddings[:1])) == expected["inverter_opens"]
    folders = list(data.glob("verifiers/*/checkpoints/*/checkpoint_*"))
    assert folders
    for folder in folders:
        assert len(checkpoints.read_progress(folder).history) == checkpoints.manifest(folder)["step"]
        assert checkpoints.read_weights(folder)
        assert checkpoints.read_optimizer(folder)


def test_the_verifier_still_scores_the_model_that_made_it(server, expected):
    body = {"inputs": expected["served_texts"], "parameters": {"mode": "embed", "verifier": "grammar"}}
    reply = httpx.post(f"{server.url}/predict", json=body, timeout=60).raise_for_status().json()
    assert reply["score"] == pytest.approx(expected["served_scores"], abs=1e-4)


def test_generated_answers_and_their_tokens_open(data, expected):
    if "generated_labels" not in expected:
        pytest.skip("this release stored no generated answers")
    store = lasttoken.StateStore(data / "generated")
    for each in (store, store.greedy):
        for name in (ROWS, *each.state_files):
            each.verify(name)
    assert store.labels.tolist()[: len(expected["generated_labels"])] == expected["generated_labels"]
    assert len(store.greedy) == expected["generated_greedy_rows"]
    assert store.layer(15).sum(dtype=np.float64) == pytest.approx(expected["generated_layer_15_sum"])


def test_answer_mode_decides_as_it_did(server, expected):
    if "answer_questions" not in expected:
        pytest.skip("this release had no answer mode")
    body = {"inputs": expected["answer_questions"], "parameters": {"mode": "answer", "verifier": "facts", "seed": 0}}
    reply = httpx.post(f"{server.url}/predict", json=body, timeout=60).raise_for_status().json()
    assert reply["score"] == pytest.approx(expected["answer_scores"], abs=1e-4)
    assert reply["confidence"] == pytest.approx(expected["answer_confidences"], abs=1e-4)
    assert reply["samples"] == expected["answer_samples"]
    offered = httpx.get(f"{server.url}/verifiers/facts").json()["accuracies"]
    assert [each["accuracy"] for each in offered] == expected["answer_accuracies"]


def test_jobs_are_listed_and_one_resumes_to_the_same_states(server, data, expected):
    with AdminClient(server) as admin:
        assert len(admin.get("/jobs").json()["jobs"]) == expected["jobs"]
        admin.post(f"/jobs/{expected['cancelled_job']}/resume").raise_for_status()
        assert admin.ended(expected["cancelled_job"])["state"] == "succeeded"
    old, new = (lasttoken.StateStore(data / name) for name in ("store", "stopped"))
    assert old.origin.differs_from(new.origin) is None
    assert np.abs(old.hidden - new.hidden).max() <= 1e-3
