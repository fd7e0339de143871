from dataclasses import replace

import pytest

from lasttoken.core.errors import InvalidInput
from tests.support.services import ask


def test_a_layer_that_the_engine_cannot_give_is_refused_by_name(smol, monkeypatch):
    monkeypatch.setattr(smol, "_facts", replace(smol._facts, layers=frozenset([15, 30]), layers_reason="why not"))
    assert smol.info()["layers_on_offer"] == [15, 30]
    assert len(ask(smol, "Hi", mode="embed", layers=[15, -1])["hidden_by_layer"]) == 2
    with pytest.raises(InvalidInput, match=r"parameters\.layers: layer 29 is not on offer: why not"):
        ask(smol, "Hi", layers=[-2])
    with pytest.raises(InvalidInput, match=r"parameters\.final_norm: the state before the final norm is not on offer"):
        ask(smol, "Hi", final_norm=False)
