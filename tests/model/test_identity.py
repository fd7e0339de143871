"""A fingerprint covers what changes a state, and nothing else."""

import json
from pathlib import Path

import pytest
from transformers import LlamaConfig

from lasttoken.core.fingerprints import same_model
from lasttoken.model.identity import fingerprint, shape_of, weight_samples, weights_digest
from lasttoken.model.loading import Checkpoint, ModelSource
from lasttoken.model.text import TextCodec, load_tokenizer
from tests.support.models import GPT2, SMOL, TEMPLATE, TURN_END, save_tiny


def fingerprint_of(model):
    checkpoint = Checkpoint(ModelSource(str(model)))
    config, tokenizer = checkpoint.config, load_tokenizer(*checkpoint.tokenizer_source)
    codec = TextCodec(tokenizer, checkpoint.end_tokens(), config.get_text_config().vocab_size)
    weights = weights_digest(weight_samples(checkpoint.folder), shape_of(config), tokenizer.get_vocab())
    return fingerprint(weights, config, checkpoint.folder, codec)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return Path(save_tiny(tmp_path, "llama"))


@pytest.mark.parametrize(
    ("model", "stored", "prompts"),
    [(SMOL, "8523467f3f0f837d-0f62d477", "b9b99552"), (GPT2, "7cfbdf6f4b03540e-185b501d", "552beb78")],
)
def test_stored_fingerprints_still_match(model, stored, prompts):
    """If another version of transformers moves these, it orphans every verifier."""
    found = fingerprint_of(model)
    assert found == f"{stored}-{prompts}"
    assert same_model(found, stored) and same_model(stored.partition("-")[0], found)
    assert not same_model(found, stored.replace("-", ".int8-")) and not same_model(found, f"{stored}-00000000")


@pytest.mark.parametrize(
    ("template", "same"),
    [
        ("{# A comment. #}" + TEMPLATE.replace("m.role", "m['role']"), True),
        ("{% if messages[0].role != 'system' %}<turn>system\nBe brief.</turn>{% endif %}" + TEMPLATE, False),
        (TEMPLATE.replace("if enable_thinking", "if enable_thinking is not false"), False),
        (TEMPLATE + "{% if tools %}{{ tools | tojson }}{% endif %}", False),
    ],
)
def test_a_template_counts_by_what_it_gives(folder, template, same):
    before = fingerprint_of(folder)
    (folder / "chat_template.jinja").write_text(template)
    assert same_model(before, fingerprint_of(folder)) == same


def test_the_day_does_not_count(folder):
    before = fingerprint_of(folder)
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}" + TEMPLATE)
    assert fingerprint_of(folder) == fingerprint_of(folder) != before


@pytest.mark.parametrize(
    ("file", "changes", "same"),
    [
        ("generation_config.json", {"eos_token_id": [1, TURN_END]}, False),
        ("tokenizer_config.json", {"eos_token": "</turn>"}, False),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, False),
        ("config.json", {"rms_norm_eps": 0.1}, False),
        ("generation_config.json", {"max_new_tokens": 7}, True),
        ("config.json", {"use_cache": False, "transformers_version": "9.0"}, True),
    ],
)
def test_which_changes_make_another_model(folder, file, changes, same):
    before = fingerprint_of(folder)
    edit(folder / file, **changes)
    assert same_model(before, fingerprint_of(folder)) == same


@pytest.mark.parametrize(
    ("old", "new", "alias"),
    [("rms_norm_eps", "epsilon", False), ("rms_norm_eps", "norm_eps", True), ("rope_parameters", "rope", True)],
)
def test_a_setting_that_transformers_renames_changes_nothing(folder, old, new, alias, monkeypatch):
    before, to_dict = fingerprint_of(folder), LlamaConfig.to_dict

    def renamed(config):
        return {new if name == old else name: value for name, value in to_dict(config).items()}

    monkeypatch.setattr(LlamaConfig, "to_dict", renamed)
    monkeypatch.setattr(LlamaConfig, "attribute_map", {old: new} if alias else {})
    assert fingerprint_of(folder) == before
