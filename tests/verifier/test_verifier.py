import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from lasttoken.core.errors import InvalidInput, NotFound
from lasttoken.core.files import atomic_write
from lasttoken.store.states import StateStore
from lasttoken.verifier import file
from lasttoken.verifier import verifier as stored
from lasttoken.verifier.heads import Head
from lasttoken.verifier.versions import Verifiers
from tests.support.stores import sample, write_store

ABOUT = {"layer": 3, "position": "text", "final_norm": False, "dtype": "float32", "fingerprint": "f1", "model": "any"}


def head(bias):
    return Head(*(np.array(part, np.float32) for part in ([10], [2], [1], [[1]], [0], [1], [bias])))


def save(folder, bias):
    with atomic_write(folder / stored.WEIGHTS) as written:
        written.write(stored.Verifier(head(bias), **ABOUT).to_bytes())


def save_version_1(folder, bias):
    save_file(vars(head(bias)), folder / stored.WEIGHTS, {"lasttoken verifier": json.dumps({"version": 1, **ABOUT})})


def test_a_replaced_verifier_is_served_at_once(tmp_path):
    verifiers = Verifiers(tmp_path)
    save(tmp_path / "facts", 0)
    first = verifiers.get("facts")
    assert (first.layer, first.position, first.final_norm) == (3, "text", False)
    assert first.score([[10], [12], [8], [-1e6]]) == pytest.approx([0.5, 0.880797, 0.268941, 0], abs=1e-6)
    assert verifiers.get("facts") is first
    save(tmp_path / "facts", 2)
    assert verifiers.get("facts").score([[10]]) == pytest.approx([0.880797])
    with pytest.raises(NotFound, match="there are: facts"):
        verifiers.get("fact")


@pytest.mark.parametrize("name", ["", "..", "../facts", "a/b", ".hidden", "facts\n", "a\0", "x" * 65])
def test_a_name_is_never_a_path(tmp_path, name):
    with pytest.raises(InvalidInput, match="no verifier name"):
        Verifiers(tmp_path).get(name)


def test_newer_files_and_kinds_of_part_ask_for_an_upgrade(tmp_path, monkeypatch):
    for name, value in (("VERSION", 4), ("KINDS", {"future": Head})):
        with monkeypatch.context() as patch:
            patch.setattr(file, name, value)
            save(tmp_path, 0)
        with pytest.raises(InvalidInput, match="upgrade"):
            stored.Verifier.load(tmp_path)


def test_version_1_loads_and_scores_as_before(tmp_path):
    save_version_1(tmp_path, 0)
    verifier = stored.Verifier.load(tmp_path)
    assert verifier.score([[12]]) == pytest.approx([0.880797])
    assert (verifier.describe()["recipe"], verifier.unfamiliar([[12]])) == (None, None)


@pytest.mark.parametrize("write", [save, save_version_1])
def test_a_truncated_or_zeroed_file_is_refused_as_damaged(tmp_path, write):
    write(tmp_path, 1)
    whole = (tmp_path / stored.WEIGHTS).read_bytes()
    tensors = 8 + int.from_bytes(whole[:8], "little")
    truncated = [whole[:length] for length in (0, 20, tensors, len(whole) - 1)]
    zeroed = [whole[:kept].ljust(len(whole), b"\0") for kept in (0, tensors, len(whole) - 4)]
    for content in [*truncated, *zeroed, whole[:tensors].ljust(len(whole), b"\xff")]:
        (tmp_path / stored.WEIGHTS).write_bytes(content)
        with pytest.raises(InvalidInput, match="is damaged"):
            stored.Verifier.load(tmp_path)


def test_any_changed_byte_is_noticed(tmp_path):
    save(tmp_path, 1)
    whole = (tmp_path / stored.WEIGHTS).read_bytes()
    for at in range(len(whole)):
        (tmp_path / stored.WEIGHTS).write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(InvalidInput):
            stored.Verifier.load(tmp_path)


def test_a_store_is_scored_at_the_verifiers_own_layer(tmp_path):
    save(tmp_path, 0)
    verifier, rows = stored.Verifier.load(tmp_path), [sample(0, "a", 1), sample(1, "b", 0)]
    states, origin = {3: np.array([[12], [8]]), 4: np.zeros((2, 1))}, {"position": "text", "final_norm": False}
    store = StateStore(write_store(tmp_path / "store", rows, states, **origin))
    for given in (store, store.hidden, store.layer(3)):
        assert verifier.score(given) == pytest.approx([0.880797, 0.268941], abs=1e-6)
    with pytest.raises(InvalidInput, match=r"store\.layer\(3\)"):
        verifier.score(store.hidden[:1])
    with pytest.raises(InvalidInput, match="different position"):
        verifier.score(StateStore(write_store(tmp_path / "other", rows, states)))


def test_scoring_needs_no_training_library():
    code = f"import sys, {stored.__name__}; print({{'torch', 'sklearn', 'matplotlib', 'scipy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
