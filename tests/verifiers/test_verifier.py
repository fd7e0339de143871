import subprocess
import sys

import numpy as np
import pytest

from lasttoken.errors import InvalidInput, NotFound
from lasttoken.storage.files import atomic_write
from lasttoken.verifiers import verifier as stored


def save(folder, bias):
    head = stored.Head(*(np.array(part, np.float32) for part in ([10], [2], [1], [[1]], [0], [1], [bias])))
    with atomic_write(folder / stored.WEIGHTS) as file:
        file.write(stored.Verifier(head, 3, "text", False, "float32", "f1", "made-up").to_bytes())


def test_a_replaced_verifier_is_served_at_once(tmp_path):
    verifiers = stored.Verifiers(tmp_path)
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
        stored.Verifiers(tmp_path).get(name)


def test_newer_and_damaged_files_are_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", 2)
        save(tmp_path, 0)
    with pytest.raises(InvalidInput, match="upgrade"):
        stored.Verifier.load(tmp_path)
    (tmp_path / stored.WEIGHTS).write_bytes(b"not weights")
    with pytest.raises(InvalidInput, match="is not a lasttoken verifier"):
        stored.Verifier.load(tmp_path)


def test_scoring_needs_no_training_library():
    code = f"import sys, {stored.__name__}; print({{'torch', 'sklearn', 'matplotlib', 'scipy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
