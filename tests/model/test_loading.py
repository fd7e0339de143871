import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lasttoken.core.errors import LoadFailed
from lasttoken.model.hardware import fastest_cpu_dtype
from lasttoken.model.loading import Checkpoint, ModelSource
from tests.support.models import save_tiny
from tests.support.services import ask, assert_exact_states, service_on
from tests.support.stock import Stock


@pytest.fixture
def folder(tmp_path):
    return Path(save_tiny(tmp_path / "model", "qwen3"))


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def refusal(model, **settings):
    with pytest.raises(LoadFailed) as failure:
        service_on(model, **settings)
    assert "\n" not in str(failure.value)
    return str(failure.value)


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ({"avx512_f": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_bfloat16_is_chosen_only_where_the_hardware_has_it(monkeypatch, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert fastest_cpu_dtype() == dtype


def test_a_model_that_cannot_load_says_why_in_one_line(folder):
    assert "absent" in refusal(folder / "absent")
    assert "kv_cache_mb" in refusal(folder, kv_cache_mb=10**9)
    edit_config(folder, attention_bias=True)
    assert "lacks" in refusal(folder)
    edit_config(folder, intermediate_size=10**10)
    assert "does not fit" in refusal(folder)


def test_remote_code_runs_only_when_the_operator_allows_it(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        "from transformers import Qwen3Config, Qwen3ForCausalLM\n"
        "class Config(Qwen3Config):\n    model_type = 'own'\n"
        "class Model(Qwen3ForCausalLM):\n    config_class = Config\n"
    )
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert "custom code" in refusal(folder)
    with service_on(folder, trust_remote_code=True) as service:
        assert ask(service, "Hi", mode="embed")["n_tokens"] == [3]


def test_an_fp8_checkpoint_loads_as_transformers_loads_it(folder):
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full((rows // 32, columns // 32), 1 / 64)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    with service_on(folder, dtype="auto") as service:
        assert service.info()["runner"] == "packed"
        assert_exact_states(ask(service, ["Hi", "Hello there"], max_new_tokens=4), Stock.of(folder))


def test_the_fingerprint_follows_the_weights_and_not_the_name_sharding_or_precision(folder, tmp_path):
    def fingerprint(path, **settings):
        with service_on(path, kernels="torch", **settings) as service:
            return service.info()["fingerprint"]

    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(copy, max_shard_size="200KB")
    tuned = save_tiny(tmp_path / "tuned", "qwen3", edit=lambda model: model.model.layers[2].mlp.up_proj.weight.mul_(2))
    assert fingerprint(folder) == fingerprint(copy, dtype="float16") != fingerprint(tuned)


def test_every_file_comes_from_one_commit_though_the_branch_moves(folder, tmp_path, monkeypatch):
    repository, old, new = tmp_path / "hub" / "models--some--model", "a" * 40, "b" * 40
    shutil.copytree(folder, repository / "snapshots" / old)
    save_tiny(repository / "snapshots" / new, "qwen3", edit=lambda model: model.model.norm.weight.zero_())
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checkpoint = Checkpoint(ModelSource("some/model", dtype="float32", device="cpu"))
    (repository / "refs" / "main").write_text(new)
    assert checkpoint.load().model.norm.weight.all()
    assert checkpoint.tokenizer_source == ("some/model", old)
