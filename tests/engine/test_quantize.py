"""With `quantize`, the model is stock's with its matrices rounded, and says so."""

import pytest
import torch

from lasttoken.core.errors import InvalidInput, LoadFailed
from lasttoken.model.hardware import cpu_has
from lasttoken.verifier.verifier import Verifier
from tests.support.models import save_tiny
from tests.support.services import ask, assert_exact_states, service_on
from tests.support.stock import Stock, difference, rounded_to_int8

pytestmark = pytest.mark.skipif(not cpu_has("avx2"), reason="the compiled kernels need AVX2")
PROMPTS = [list(range(10, 50)), [7, 8, 9]]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *(pytest.param(name, "lean", marks=pytest.mark.slow) for name in ("llama", "lean_hybrid")),
        ("qwen3_moe", "compiled"),
    ],
)
def test_states_are_those_of_the_rounded_weights(name, kernels, tmp_path):
    # Through all six of its layers, rounding moves the tiny hybrid's states so far that the start refuses it.
    shallow = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    path = save_tiny(tmp_path, name, **shallow if name == "lean_hybrid" else {})
    with service_on(path, quantize="int8") as service:
        assert (service.info()["quantize"], service.info()["kernels"]) == ("int8", kernels)
        reply = ask(service, PROMPTS, max_new_tokens=6)
    stock = Stock(path)
    assert difference(reply["hidden"][0], stock.states(PROMPTS[0] + reply["token_ids"][0])[-1][-1]) > 0.01
    for label, weight in stock.model.named_parameters():
        if "_proj" in label and "bias" not in label:
            weight.data = rounded_to_int8(weight.data)
    assert_exact_states(reply, stock)


def test_a_verifier_of_the_exact_model_is_refused(tmp_path):
    path, data = save_tiny(tmp_path / "model", "qwen3_moe"), tmp_path / "data"
    with service_on(path, data_dir=data) as exact:
        Verifier.from_linear(torch.ones(64), like=ask(exact, PROMPTS, mode="embed")).save(data / "verifiers" / "own")
        assert len(ask(exact, PROMPTS, max_new_tokens=1, verifier="own")["score"]) == 2
    with service_on(path, data_dir=data, quantize="int8") as rounded, pytest.raises(InvalidInput, match=r"\.int8-"):
        ask(rounded, PROMPTS, max_new_tokens=1, verifier="own")


@pytest.mark.parametrize(
    ("name", "changes", "settings", "cause"),
    [
        ("llama", {}, {"runner": "stock"}, "the stock runner"),
        ("llama", {}, {"kernels": "torch"}, "the torch kernels"),
        ("llama", {}, {"dtype": "float16"}, "float32 or bfloat16"),
        ("llama", {}, {"vllm_url": "http://127.0.0.1:1", "device": "auto"}, "vllm_url"),
        ("llama", {"hidden_size": 48}, {}, "width is 48"),
        ("long_rope", {}, {}, "cannot be used"),
    ],
)
def test_it_is_refused_by_name_where_it_does_not_fit(name, changes, settings, cause, tmp_path):
    with pytest.raises(LoadFailed, match=f"^quantize .*{cause}"):
        service_on(save_tiny(tmp_path, name, **changes), quantize="int8", **settings)
