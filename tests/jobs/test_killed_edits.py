"""kill -9 before each change that `relabel` or a delete makes to the disk."""

import subprocess
import sys

import numpy as np
import pytest

from lasttoken import StateStore
from tests.jobs import killed_at_each_step
from tests.jobs.killed_at_each_step import open_library, relabel_in_place
from tests.support.stores import sample, write_store

STATES = np.arange(4.0).reshape(2, 2)
OLD, NEW = [1, 1, 1, 1], [1, 0, 1, 0]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    data = tmp_path_factory.mktemp("killed") / "data"
    samples = [sample(0, text, 1, references=["Lima"]) for text in ("Lima", "It is Lima")]
    for name in ("store", "store/greedy"):
        write_store(data / name, samples, {4: STATES})
    subprocess.run([sys.executable, killed_at_each_step.__file__, data, "relabel", "delete"], check=True)
    return lambda action: sorted(data.parent.glob(f"data-{action}-*"), key=lambda path: (len(path.name), path))


def labels_if_whole(data):
    if not (data / "store/manifest.json").exists():
        return None
    parts = [store := StateStore(data / "store"), store.greedy]
    assert all(np.array_equal(part.hidden, STATES) for part in parts)
    return [each.label for part in parts for each in part]


def assert_one_switch(found, before, after):
    """Several kills must fall on each side of it."""
    early, late = found.count(before), found.count(after)
    assert found == [before] * early + [after] * late and early > 1 and late > 2


def test_relabel_leaves_the_old_store_or_the_new_and_can_run_again(killed):
    assert_one_switch(list(map(labels_if_whole, killed("relabel"))), OLD, NEW)
    for data in killed("relabel"):
        relabel_in_place(data)
        assert labels_if_whole(data) == NEW and [path.name for path in data.iterdir()] == ["store"]


def test_a_delete_leaves_the_store_whole_or_gone_and_the_next_start_clears_the_remains(killed):
    found = list(map(labels_if_whole, killed("delete")))
    assert_one_switch(found, OLD, None)
    for data, labels in zip(killed("delete"), found, strict=True):
        listing = open_library(data).listing("", 0, 10)
        assert (len(listing.stores), listing.files) == (bool(labels), [])
        assert len(list(data.rglob("rows.jsonl"))) == 2 * bool(labels)
