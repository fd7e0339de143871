from dataclasses import fields

import numpy as np
import pytest

from lasttoken import Client
from lasttoken.api.reply import PredictReply
from lasttoken.client import Result
from lasttoken.core import errors
from tests.support.models import SMOL
from tests.support.random_verifier import write_verifier
from tests.support.servers import serve
from tests.support.stock import TOLERANCE, Stock, difference

PROMPTS = [f"Name {count} colours." for count in range(2, 9)]
SAMPLING = {"n": 2, "temperature": 1.0, "max_new_tokens": 4, "layers": [1, -1], "return_prompt_state": True}


@pytest.fixture(scope="module")
def strict_server(tiny_llama, tmp_path_factory):
    """Takes three inputs a request, wants a key, and has a verifier."""
    data = tmp_path_factory.mktemp("data")
    flags = ["--model", str(tiny_llama), "--dtype", "float32", "--max-inputs", "3", "--data-dir", str(data)]
    with serve(*flags, env={"LASTTOKEN_API_KEY": "key"}) as server:
        reply = Client(server.url, "key").predict({"inputs": "Hi", "parameters": {"mode": "embed"}})
        yield server.url, write_verifier(data / "verifiers" / "judge", reply)


def test_generate_gives_stock_states_as_arrays(smol_server):
    with Client(smol_server) as client:
        result = client.generate(
            ["What is the capital of France?", [{"role": "user", "content": "Tell me a long story."}]],
            max_new_tokens=8,
            layers=(15,),
            return_token_ids=True,
            return_prompt_state=True,
        )
    assert result.generated[0] == "The capital of France is Paris."
    assert result.hit_cap.tolist() == [False, True]
    assert result.n_tokens.tolist() == [8, 8]
    assert (result.hidden.dtype, result.hidden.shape, result.hidden.flags.writeable) == (np.float32, (2, 576), True)
    for row, (prompt, answer) in enumerate(zip(result.prompt_token_ids, result.token_ids, strict=True)):
        states = Stock.of(SMOL).states(prompt + answer)
        assert difference(result.hidden[row], states[-1][-1]) <= TOLERANCE
        assert difference(result.hidden_by_layer[15][row], states[15][-1]) <= TOLERANCE
        assert difference(result.prompt_hidden[row], states[-1][len(prompt) - 1]) <= TOLERANCE


def test_a_result_has_every_column_of_a_reply():
    for_other_clients = {"normalized", "generated_text", "details"}
    assert {field.name for field in fields(Result)} == PredictReply.model_fields.keys() - for_other_clients


def test_a_text_that_was_cut_is_flagged_and_told(smol_server):
    with pytest.warns(UserWarning, match="1 of 2 texts were too long"):
        assert Client(smol_server).embed(["A cat", "A cat sat on a mat"], max_length=3).hit_cap.tolist() == [
            False,
            True,
        ]


def test_embed_takes_arrays_and_keeps_each_answer_with_its_input(smol_server):
    prompts, answers = np.arange(100, 120).reshape(5, 4), np.arange(300, 310).reshape(5, 2)
    result = Client(smol_server, rows_per_part=2).embed(prompts, answers=answers)
    assert result.generated is None
    for row, ids in enumerate(np.hstack([prompts, answers]).tolist()):
        assert difference(result.hidden[row], Stock.of(SMOL).states(ids)[-1][-1]) <= TOLERANCE


@pytest.mark.parametrize("seed", [7, 2**64 - 2, [5, 5, 9, 1, 0, 3, 5]])
def test_parts_give_the_rows_of_one_request(smol_server, seed):
    body = {"inputs": PROMPTS, "parameters": {**SAMPLING, "seed": seed, "return_token_ids": True}}
    whole = Client(smol_server).post("/predict", body)
    joined = Client(smol_server, rows_per_part=6).predict(body)
    assert list(joined) == list(whole)
    assert len(set(whole["generated"])) > 3
    for key in ("hidden", "prompt_hidden"):
        assert difference(joined.pop(key), whole.pop(key)) <= TOLERANCE
    for layer, rows in whole.pop("hidden_by_layer").items():
        assert difference(joined["hidden_by_layer"].pop(layer), rows) <= TOLERANCE
    assert joined == whole | {"hidden_by_layer": {}}


@pytest.mark.slow
def test_a_part_past_the_servers_limit_is_halved(strict_server):
    url, _ = strict_server
    halved = Client(url, "key").generate(PROMPTS, seed=3, **SAMPLING)
    fitting = Client(url, "key", rows_per_part=2).generate(PROMPTS, seed=3, **SAMPLING)
    assert len(halved.generated) == 14
    assert halved.generated == fitting.generated
    assert difference(halved.hidden, fitting.hidden) <= TOLERANCE


@pytest.mark.slow
def test_scores_and_best_come_along(strict_server):
    url, verifier = strict_server
    client = Client(url, "key", rows_per_part=8)
    embedded = client.embed(PROMPTS, verifier="judge")
    assert embedded.score == pytest.approx(verifier.score(embedded.hidden), abs=1e-5)

    options = {"n": 4, "temperature": 1.0, "seed": 0, "max_new_tokens": 3, "stop": [" t", " s", " c", " p"]}
    result = client.generate(PROMPTS, verifier="judge", **options)
    assert 0 < result.hit_cap.sum() < 28
    assert [score is None for score in result.score] == result.hit_cap.tolist()
    scores = np.where(result.hit_cap, -1, verifier.score(result.hidden)).reshape(7, 4)
    assert scores[range(7), result.best].tolist() == scores.max(axis=1).tolist()


@pytest.mark.slow
def test_the_servers_refusals_are_raised(strict_server):
    url, _ = strict_server
    with pytest.raises(errors.Unauthorized):
        Client(url, "wrong").embed("Hi")
    with pytest.raises(errors.NotFound, match="judge"):
        Client(url, "key").embed("Hi", verifier="jduge")
    with pytest.raises(errors.TooLarge, match="256"):
        Client(url, "key").generate(PROMPTS, n=257)
    with pytest.raises(errors.InvalidInput, match=r"inputs\[1\].*part that starts at input 2"):
        Client(url, "key", rows_per_part=2).embed([[1], [2], [3], [10**7]])


@pytest.mark.slow
def test_a_long_list_shows_progress_on_a_terminal_only(strict_server, monkeypatch, capsys):
    url, _ = strict_server
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    Client(url, "key", rows_per_part=2).embed(PROMPTS)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    Client(url, "key", rows_per_part=2, progress=False).embed(PROMPTS)
    assert capsys.readouterr() == ("", "")
    Client(url, "key", rows_per_part=2).embed(PROMPTS)
    assert "100%" in capsys.readouterr().err
