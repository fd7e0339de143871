import numpy as np
import pytest

from lasttoken.core.errors import InvalidInput, NotFound
from lasttoken.verifier.verifier import WEIGHTS, Verifier
from lasttoken.verifier.versions import Verifiers
from tests.support.stores import ORIGIN


def probe(bias):
    return Verifier.from_linear(np.ones(3), bias, like=ORIGIN)


def test_a_version_goes_live_when_promoted_and_can_be_rolled_back(tmp_path):
    verifiers, old, new = Verifiers(tmp_path), probe(0), probe(1)
    versions = verifiers.versions("quiz")
    old.save(tmp_path / "quiz")  # as a release left it
    assert versions.add(new, {"report.json": b"new"}) == 2
    assert (verifiers.get("quiz").version, verifiers.get("quiz").digest) == (1, old.digest)
    assert verifiers.get("quiz", 2).digest == new.digest != old.digest

    versions.promote(2)
    assert (verifiers.get("quiz").version, (tmp_path / "quiz/report.json").read_bytes()) == (2, b"new")
    versions.promote(1)
    assert [(each["version"], each["live"]) for each in versions.describe()] == [(1, True), (2, False)]
    assert verifiers.get("quiz").digest == old.digest
    assert not (tmp_path / "quiz/report.json").exists()
    with pytest.raises(NotFound, match="no version 3; there are: 1, 2"):
        versions.promote(3)


def test_a_saved_probe_is_kept_and_a_damaged_version_never_goes_live(tmp_path):
    versions = Verifiers(tmp_path).versions("quiz")
    versions.promote(versions.add(probe(0), {}))
    probe(5).save(versions.folder)
    versions.promote(1)
    assert (versions.live, versions.load(2).digest) == (1, probe(5).digest)
    (versions.path(2) / WEIGHTS).write_bytes(b"")
    with pytest.raises(InvalidInput, match="damaged"):
        versions.promote(2)
    assert versions.live == 1
