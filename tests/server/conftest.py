from itertools import pairwise

import httpx
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from lasttoken import Settings
from lasttoken.service import Service
from tests.server.serving import served
from tests.support.models import SMOL

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    """A real Llama whose next token follows from the last one alone.

    It reasons, then answers with characters that take several tokens. After "~" it repeats that without end.
    """
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    tokenizer.chat_template = TEMPLATE
    script = tokenizer.encode("\n<think>Two and two</think>Four 🦜語!<|im_end|>")
    assert len(set(script)) == len(script)
    (endless,) = tokenizer.encode("~")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=32768,
        tie_word_embeddings=False,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        layer, embeddings = model.model.layers[0], model.model.embed_tokens.weight
        for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, embeddings, model.lm_head.weight):
            weight.zero_()
        embeddings[:, -1] = 1
        model.lm_head.weight[tokenizer.eos_token_id, -1] = 5
        for axis, (token, following) in enumerate([*pairwise(script), (endless, endless)]):
            embeddings[token] = torch.eye(32)[axis]
            model.lm_head.weight[following, axis] = 5
    folder = tmp_path_factory.mktemp("scripted")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def scripted_settings(scripted_model, tmp_path_factory):
    return Settings(model=scripted_model, dtype="float32", kernels="torch", data_dir=tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def scripted_service(scripted_settings):
    service = Service(scripted_settings)
    yield service
    service.close()


@pytest.fixture(scope="session")
def scripted(scripted_settings, scripted_service):
    with served(scripted_settings, scripted_service) as http:
        yield http


@pytest.fixture
def serve_scripted(scripted_settings, scripted_service):
    """A server of its own over the shared service, for settings that only the server reads."""
    return lambda **changes: served(scripted_settings.model_copy(update=changes), scripted_service)


@pytest.fixture(scope="session")
def smol_http(smol_server):
    with httpx.Client(base_url=smol_server, timeout=120, trust_env=False) as http:
        yield http
