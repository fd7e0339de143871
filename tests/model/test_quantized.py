"""Checkpoints in the compressed-tensors format, which the `quantized` extra reads."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support.models import byte_tokenizer, save_tiny
from tests.support.services import ask, assert_exact_states, service_on
from tests.support.stock import Stock

compressors = pytest.importorskip("compressed_tensors.compressors", reason="it needs the quantized extra")
quantization = pytest.importorskip("compressed_tensors.quantization")

# The format's scheme, and the largest number that it stores.
SCHEMES = {
    "fp8": ({"num_bits": 8, "type": "float", "strategy": "channel"}, 448),
    "int4": ({"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}, 7),
}


def save_compressed(folder, name):
    weights, largest = SCHEMES[name]
    model = AutoModelForCausalLM.from_pretrained(save_tiny(folder / "plain", "qwen3")).requires_grad_(False)
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for module in model.modules():
        if (scale := getattr(module, "weight_scale", None)) is not None:
            scale.data.copy_(module.weight.view(*scale.shape, -1).abs().amax(-1) / largest)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    byte_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("name", SCHEMES)
def test_it_is_served_as_transformers_computes_it(name, tmp_path):
    save_compressed(tmp_path, name)
    assert (tmp_path / "model.safetensors").stat().st_size < (tmp_path / "plain/model.safetensors").stat().st_size / 2
    with service_on(tmp_path) as service:
        assert service.info()["runner"] == "packed"
        assert_exact_states(ask(service, ["Hi", "Hello there"], max_new_tokens=4), Stock.of(tmp_path))
