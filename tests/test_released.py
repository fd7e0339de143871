"""The two promises to users of a release: their programs keep working, and what they stored opens whole.

Each folder of `../shared/released` holds a release's names, a data directory that it wrote, and what it read there.
"""

import inspect
import json
import re
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import typer

import lasttoken
from lasttoken.cli import app
from lasttoken.inverter.books import read_books
from lasttoken.store.states import ROWS, layer_file
from lasttoken.training import checkpoints
from tests.support.admin import AdminClient
from tests.support.servers import serve

RELEASES = sorted(Path(__file__).parents[2].glob("shared/released/*"))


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


def names(release, kind):
    lines = (release / "interface.txt").read_text().splitlines()
    found = [line.removeprefix(f"{kind} ") for line in lines if line.startswith(f"{kind} ")]
    assert found
    return found


def test_every_flag_is_still_there(release):
    commands = typer.main.get_command(app).commands
    options = [(name, option) for name, command in commands.items() for option in command.params]
    present = {f"{name} {flag}" for name, option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(names(release, "command")) <= present


def test_every_python_name_and_argument_is_still_there(release):
    for line in names(release, "python"):
        owner, member, argument = re.fullmatch(r"(\w+)(?:\.(\w+))?(?:\((\w+)\))?", line).groups()
        found = getattr(lasttoken, owner)
        found = getattr(found, member) if member else found
        assert argument is None or argument in inspect.signature(found).parameters, line


def test_every_route_is_still_there(release, server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    present = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert set(names(release, "route")) <= present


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


def test_jobs_are_listed_and_one_resumes_to_the_same_states(server, data, expected):
    with AdminClient(server) as admin:
        assert len(admin.get("/jobs").json()["jobs"]) == expected["jobs"]
        admin.post(f"/jobs/{expected['cancelled_job']}/resume").raise_for_status()
        assert admin.ended(expected["cancelled_job"])["state"] == "succeeded"
    old, new = (lasttoken.StateStore(data / name) for name in ("store", "stopped"))
    assert old.origin.differs_from(new.origin) is None
    assert np.abs(old.hidden - new.hidden).max() <= 1e-3
