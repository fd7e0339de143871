import json

import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.inverter.books import Embedder
from lasttoken.inverter.vectors import read_vectors


def read(position, origin):
    return read_vectors(json.dumps({"hidden": [[1, 2]], "position": position}).encode(), origin, pytest.fail).tolist()


def test_a_mean_state_is_refused_where_the_inverter_is_known_to_read_one_tokens():
    ours = Embedder(fingerprint="f00")
    assert read("final", ours) == read("prompt", ours) == read("mean", Embedder()) == [[1, 2]]
    with pytest.raises(InvalidInput, match="means over"):
        read("mean", ours)
