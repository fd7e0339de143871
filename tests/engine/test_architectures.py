"""The popular families, with boundaries that the parity check reaches only at reduced size. `scripts/sweep` has all."""

import json

import pytest

from lasttoken.core.errors import LoadFailed
from lasttoken.engine.local.kernels.torch import attention
from lasttoken.engine.local.runners import mixing
from tests.support.architectures import BOUNDARY, DEPTH, HEAD_WIDTH, largest_error, save_architecture
from tests.support.services import service_on
from tests.support.stock import TOLERANCE

PACKED = {
    "deepseek_v3": "latent",
    "falcon_h1": "full and recurrent",
    "gemma3n": "full and shared and sliding",
    "gemma4_text": "full and shared and sliding",
    "granitemoehybrid": "full and recurrent",
    "lfm2": "full and recurrent",
    "llama4_text": "chunked and full",
    "mamba": "recurrent",
    "mistral3": "sliding",
    "nemotron_h": "full and recurrent",
    "phi3": "full",
    "qwen3_5_moe_text": "full and recurrent",
    "qwen3_vl": "full",
}


@pytest.mark.parametrize("model_type", PACKED)
def test_on_the_packed_runner(model_type, tmp_path):
    model = save_architecture(tmp_path, model_type)
    with service_on(tmp_path, max_batch_tokens=48) as service:
        assert service.info()["runner_reason"].startswith(f"its layers are {PACKED[model_type]};")
        assert largest_error(service, model) <= TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "way"),
    [("llama4_text", "batches of one length"), ("mamba", "padded batches"), ("bloom", "padded batches")],
)
def test_on_the_stock_runner(model_type, way, tmp_path):
    model = save_architecture(tmp_path, model_type)
    with service_on(tmp_path, runner="stock") as service:
        assert service.info()["runner_reason"].endswith(way)
        assert largest_error(service, model) <= TOLERANCE


@pytest.mark.parametrize("settings", [{}, {"kernels": "torch"}, {"runner": "stock"}], ids=str)
@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_key_that_the_forward_ignores_changes_nothing(key, settings, tmp_path):
    model, config = save_architecture(tmp_path, "llama"), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: BOUNDARY}))
    with service_on(tmp_path, **settings) as service:
        assert "from its start" not in service.info()["runner_reason"]
        assert largest_error(service, model) <= TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "owner", "name", "broken"),
    [
        ("mistral", attention, "_oldest_seen", lambda positions, spec: 0 * positions),
        ("llama4_text", mixing, "_retuned", lambda module, query, positions: query),
    ],
)
def test_a_fault_that_shows_only_past_a_boundary_is_caught(model_type, owner, name, broken, tmp_path, monkeypatch):
    save_architecture(tmp_path, model_type)
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(LoadFailed, match="parity"):
        service_on(tmp_path, runner="packed", kernels="torch")


def test_latents_and_shared_keys_take_their_own_room_and_no_more(tmp_path):
    floats_by_model = {"deepseek_v3": DEPTH * (32 + 16), "gemma3n_text": DEPTH // 2 * 2 * 2 * HEAD_WIDTH}
    for model_type, floats in floats_by_model.items():
        save_architecture(tmp_path / model_type, model_type)
        with service_on(tmp_path / model_type, kernels="torch", kv_cache_mb=3) as service:
            assert service.stats().kv_capacity_tokens == 3 * 2**20 // (4 * floats)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    save_architecture(tmp_path, "bert")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"is_decoder": False}))
    with pytest.raises(LoadFailed, match="not causal"):
        service_on(tmp_path)
