import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from lasttoken.core.errors import LoadFailed
from lasttoken.core.fingerprints import same_model
from tests.support.architectures import largest_error
from tests.support.models import save_tiny
from tests.support.services import service_on
from tests.support.stock import TOLERANCE


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "qwen3", tie_word_embeddings=True)


@torch.no_grad()
def save_adapter(folder, base, targets=("q_proj", "down_proj"), **options):
    torch.manual_seed(1)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules=targets, **options))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return str(folder)


def fingerprint(model, **settings):
    with service_on(model, kernels="torch", **settings) as service:
        return service.info()["fingerprint"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"targets": ["v_proj", "lm_head"]}], ids=str)
def test_an_adapter_gives_the_states_of_the_unmerged_model(base, tmp_path, options):
    adapter = save_adapter(tmp_path, base, **options)
    unmerged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    with service_on(adapter, kernels="torch") as service:
        assert largest_error(service, unmerged) <= TOLERANCE


def test_the_identity_covers_the_adapter_however_it_is_named(base, tmp_path):
    adapter, stronger = save_adapter(tmp_path / "one", base), save_adapter(tmp_path / "other", base, lora_alpha=16)
    alone = fingerprint(adapter)
    assert alone == fingerprint(base, adapter=adapter) != fingerprint(stronger)
    assert not same_model(alone, fingerprint(base).partition("-")[0])


def test_an_adapter_that_cannot_be_merged_is_refused(base, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", base)
    for layers in (2, 6):
        with pytest.raises(LoadFailed, match="does not fit"):
            service_on(save_tiny(tmp_path / str(layers), "qwen3", num_hidden_layers=layers), adapter=adapter)
    with pytest.raises(LoadFailed, match=r"no adapter_config\.json"):
        service_on(base, adapter=base)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_type": "PREFIX_TUNING"}))
    with pytest.raises(LoadFailed, match="PREFIX_TUNING"):
        service_on(adapter)
