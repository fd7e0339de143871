"""A verifier's scores on replies."""

from dataclasses import replace

import numpy as np
import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.verifier.recipe import Recipe
from lasttoken.verifier.verifier import WEIGHTS
from tests.support.models import END, save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, service_on

SAMPLED = {"n": 8, "temperature": 1, "seed": 3, "max_new_tokens": 4}


@pytest.fixture
def service(tmp_path):
    """A fifth of its vocabulary ends an answer, so some rows end and some are cut off."""
    model = save_tiny(tmp_path / "model", "llama", eos_token_id=[END, *range(200, 250)])
    with service_on(model, data_dir=tmp_path) as service:
        yield service


def train(service, **about):
    folder = service.settings.data_dir / "verifiers" / "judge"
    return write_verifier(folder, ask(service, "Hi", mode="embed") | about)


def test_scores_come_from_the_verifiers_own_layer_and_position(service):
    verifier = train(service, layer=2, position="text")
    seen = ask(service, ["One", "Two"], layers=[2], position="text", **SAMPLED)
    reply = ask(service, ["One", "Two"], verifier="judge", position="prompt", final_norm=False, **SAMPLED)
    cut = np.array(reply["hit_cap"], bool)
    expected = np.where(cut, -1, verifier.score(np.array(seen["hidden_by_layer"]["2"])))
    assert 0 < cut.sum() < 16
    assert [score is None for score in reply["score"]] == cut.tolist()
    assert [score for score in reply["score"] if score is not None] == pytest.approx(expected[~cut], abs=1e-5)
    assert reply["best"] == expected.reshape(2, 8).argmax(1).tolist()
    assert "warning" not in reply
    assert "hidden_by_layer" not in reply


def test_embed_is_scored_and_a_cut_off_row_is_best_only_among_its_like(service):
    verifier = train(service)
    reply = ask(service, ["a", "a long one"], mode="embed", max_length=5, verifier="judge")
    assert reply["score"] == [pytest.approx(verifier.score(np.array(reply["hidden"]))[0]), None]
    assert reply["best"] == [0, 0]


def test_a_verifier_for_another_model_is_refused_by_name(service):
    train(service, fingerprint="0" * 16, model="elsewhere")
    with pytest.raises(InvalidInput, match=r"judge .*another model \(elsewhere"):
        ask(service, "Hi", verifier="judge")


def test_another_precision_gets_a_warning(service):
    train(service, dtype="bfloat16")
    assert "bfloat16" in ask(service, "Hi", verifier="judge", max_new_tokens=1)["warning"]


@pytest.mark.parametrize("position", ["final", "text", "mean"])
def test_a_supplied_answer_gets_the_score_of_the_same_answer_generated(smol, tmp_path, monkeypatch, position):
    """After the examples the model ends with the stop string, and in chat with its end token."""
    monkeypatch.setattr(smol._verifiers, "folder", tmp_path)
    plain = write_verifier(tmp_path / "judge", ask(smol, "Hi", mode="embed") | {"layer": 18, "position": position})
    verifier = replace(plain, recipe=Recipe(stop=["\n"]), trained_on="generated answers")
    (tmp_path / "judge" / WEIGHTS).write_bytes(verifier.to_bytes())
    examples = "Q: Capital of Italy?\nA: Rome\nQ: Capital of France?\nA:"
    for prompt, chat, ending in (
        (examples, False, "stop_sequence"),
        ("What is the capital of France?", True, "eos_token"),
    ):
        generated = ask(smol, prompt, chat=chat, stop="\n", max_new_tokens=12, verifier="judge")
        (text,) = generated["generated"]
        assert generated["finish_reason"] == [ending]
        supplied = ask(smol, [prompt] * 2, mode="embed", chat=chat, answers=[text, text.strip()], verifier="judge")
        assert supplied["token_ids"] == generated["token_ids"] * 2
        assert supplied["score"] == pytest.approx(generated["score"] * 2, abs=1e-4)
