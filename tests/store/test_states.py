import base64
import json

import numpy as np
import pytest

from lasttoken.client.stored import states_of
from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.store.edits import copy_store, correct_label, replacing_store
from lasttoken.store.pages import Search, count_rows
from lasttoken.store.states import StateStore
from lasttoken.store.writer import StoreWriter
from tests.support.stores import ORIGIN, sample


def append(writer, value, **changes):
    encoded = base64.b64encode(np.array([value, -1], "<f4").tobytes()).decode()
    reply = {**ORIGIN, "hidden": [[value, 0], [value, 1]], "hidden_by_layer": {"-3": [encoded] * 2}}
    samples = [sample(value, "a\u2028b\n", 1), sample(value, "cut", 0, hit_cap=1)]
    writer.append(samples, states_of({**reply, "prompt_hidden": [[value, 9]], **changes}))


@pytest.fixture
def path(tmp_path):
    with StoreWriter(tmp_path / "store", {}) as writer:
        append(writer, 1)
        writer.commit()
    return writer.path


def test_a_store_opens_memory_mapped(path):
    store = StateStore(str(path))
    assert isinstance(store.hidden, np.memmap)
    assert store.hidden.tolist() == [[1, 0], [1, 1]]
    assert store.layers == [2, 4]
    assert store.layer(2).tolist() == store.layer(-3).tolist() == [[1, -1]] * 2
    assert store.prompt_hidden.tolist() == [[1, 9]] * 2
    assert [(each.text, each.label) for each in store] == [("a\u2028b\n", 1), ("cut", None)]
    with pytest.raises(InvalidInput, match=r"no layer 3; it holds \[2, 4\]"):
        store.layer(3)


def test_rows_after_the_last_commit_are_neither_read_nor_kept(path):
    with StoreWriter(path, {}, resume=True) as writer:
        append(writer, 2)
    assert len(StateStore(path).samples) == len(StateStore(path).hidden) == 2
    with StoreWriter(path, {}, resume=True) as writer:
        append(writer, 3)
        writer.commit()
    store = StateStore(path)
    assert store.hidden[:, 0].tolist() == [int(each.group) for each in store] == [1, 1, 3, 3]
    store.verify("layer_4.f32")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fingerprint": "f2"}, "different models"),
        ({"position": "text"}, "position"),
        ({"hidden_by_layer": {}}, "shape"),
    ],
)
def test_other_states_are_not_mixed_in(path, changes, cause):
    with StoreWriter(path, {}, resume=True) as writer, pytest.raises(InvalidInput, match=cause):
        append(writer, 2, **changes)


def test_one_writer_at_a_time(path):
    with StoreWriter(path, {}, resume=True), pytest.raises(Conflict, match="Another run"):
        StoreWriter(path, {})
    assert len(StateStore(path)) == 2


def test_replacing_a_store_touches_only_its_own_files(path, tmp_path):
    (path / "notes.txt").write_text("mine")
    with StoreWriter(path, {}):
        assert sorted(each.name for each in path.iterdir()) == ["manifest.json", "notes.txt"]
    (tmp_path / "rows.jsonl").write_text("mine")
    with pytest.raises(Conflict, match="not part of a state store"):
        StoreWriter(tmp_path, {})
    assert (tmp_path / "rows.jsonl").read_text() == "mine"


def test_damage_and_newer_versions_are_named(path):
    (path / "layer_2.f32").write_bytes(bytes(16))
    with pytest.raises(InvalidInput, match=r"layer_2\.f32 is damaged"):
        StoreWriter(path, {}, resume=True)
    (path / "layer_4.f32").write_bytes(bytes(15))
    with pytest.raises(InvalidInput, match="shorter than the 16 bytes"):
        StateStore(path).layer(4)
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"version": 4}))
    with pytest.raises(InvalidInput, match="upgrade"):
        StateStore(path)


def test_a_correction_names_the_store_that_it_was_read_from(path):
    read = StateStore(path)
    assert correct_label(path, 0, None, 0, read.identity).label_source == "person"
    assert StateStore(path).identity == read.identity
    with replacing_store(path) as staging:
        copy_store(read, staging, read.samples, {})
    with pytest.raises(Conflict, match="has been replaced"):
        correct_label(path, 0, read.samples[0].id, 1, read.identity)


def test_a_search_in_answers_alone_is_counted(tmp_path, path):
    store = StateStore(path)
    rows = [each.model_copy(update={"question": "Is it Rome?", "text": "Oslo"}) for each in store]
    rows[0].text = "ROME"
    copy_store(store, tmp_path / "copy", rows, {})
    counts = [count_rows(StateStore(tmp_path / "copy"), Search(None, "rome", within)) for within in ("all", "answers")]
    assert counts == [(len(store), None), (1, None)] and len(store) > 1
