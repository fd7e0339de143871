"""The mean over a run of tokens, and their states one by one."""

import base64

import numpy as np
import pytest

from lasttoken import Client, StateStore, collect
from lasttoken.core.errors import InvalidInput, TooLarge
from lasttoken.pipelines.context import Watcher
from tests.server.serving import served
from tests.support.models import END, save_tiny
from tests.support.services import ask, service_on
from tests.support.stock import TOLERANCE, Stock, difference

SAMPLED = {"n": 3, "temperature": 1, "seed": 1, "max_new_tokens": 12, "layers": [0, 2]}
PROMPTS = ["A prompt that is long enough to fill several blocks of the store.", "Hi"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "llama", eos_token_id=[END, *range(230, 250)])


@pytest.fixture(scope="module", params=["packed", "stock"])
def service(request, model, tmp_path_factory):
    settings = {"max_batch_tokens": 24, "kv_cache_mb": 1, "data_dir": tmp_path_factory.mktemp("data")}
    with service_on(model, runner=request.param, kernels="torch", **settings) as service:
        yield service


def assert_exact(reply, model, whole_text=False):
    """Every row and layer of a reply for mean or all."""
    every_row = zip(reply["prompt_token_ids"], reply["token_ids"], strict=True)
    for row, (prompt, answer) in enumerate(every_row):
        states = Stock.of(model).states(prompt + answer)
        for layer, rows in ({"-1": reply["hidden"]} | reply.get("hidden_by_layer", {})).items():
            state = states[int(layer)]
            if reply["position"] == "mean":
                assert difference(rows[row], state[0 if whole_text else len(prompt) :].mean(0)) < TOLERANCE
            else:
                assert difference(rows[row], state[reply["positions"][row]]) < TOLERANCE


@pytest.mark.parametrize("position", ["mean", "all"])
def test_answers_and_texts_are_exact_cold_and_after_a_prefix_hit(service, model, position):
    service.clear_prefix_cache()
    for _ in range(2):
        reply = ask(service, PROMPTS, position=position, **SAMPLED)
        assert set(reply["hit_cap"]) == {0, 1}
        assert_exact(reply, model)
        assert_exact(ask(service, PROMPTS, mode="embed", position=position, layers=[1]), model, whole_text=True)
        assert_exact(ask(service, PROMPTS, mode="embed", position=position, answers=["Yes, it is.", ""]), model)


@pytest.mark.parametrize("service", ["packed"], indirect=True)
@pytest.mark.parametrize("position", ["mean", "all"])
def test_after_preemption(service, model, position):
    before = service.stats().preemptions
    count = service.stats().kv_capacity_tokens // 50
    prompts = [[number + 6] * 8 for number in range(count)]
    reply = ask(service, prompts, position=position, max_new_tokens=64, ignore_eos=True)
    assert service.stats().preemptions > before
    assert_exact(reply, model)


@pytest.mark.parametrize(("every", "kept"), [(1, [1, 2, 3, 4, 5, 6]), (2, [2, 4, 6]), (4, [4, 6]), (9, [6])])
def test_every_keeps_each_kth_token_and_the_last(service, model, every, kept):
    reply = ask(service, [[7, 8, 9]], position="all", every=every, max_new_tokens=6, ignore_eos=True)
    assert reply["positions"] == [[2 + count for count in kept]]
    assert_exact(reply, model)
    text = ask(service, [[7, 8, 9, 10, 11, 12]], mode="embed", position="all", every=every, encoding="base64")
    assert text["positions"] == [[count - 1 for count in kept]]
    assert [len(base64.b64decode(vector)) for vector in text["hidden"][0]] == [4 * 64] * len(kept)


def test_an_answer_with_no_token_is_flagged_and_has_the_prompts_state_for_a_mean(service):
    for empty in ({"max_new_tokens": 0}, {"mode": "embed", "answers": ["cut"], "max_length": 2}):
        mean, prompt, each = (ask(service, [[7, 8]], position=name, **empty) for name in ("mean", "prompt", "all"))
        assert mean["hit_cap"] == each["hit_cap"] == [1]
        assert difference(mean["hidden"], prompt["hidden"]) < TOLERANCE
        assert each["hidden"] == each["positions"] == [[]]


def test_what_does_not_fit_is_refused_by_name(service, monkeypatch):
    with pytest.raises(InvalidInput, match="every needs"):
        ask(service, "Hi", every=2)
    with pytest.raises(InvalidInput, match=r"parameters\.encoding: a handler"):
        ask(service, "Hi", encoding="safetensors")
    monkeypatch.setattr(service.settings, "max_reply_values", 640)
    with pytest.raises(TooLarge, match="raise every"):
        ask(service, "Hi", position="all", max_new_tokens=11)
    assert ask(service, "Hi", position="all", max_new_tokens=20, every=2)["positions"]


@pytest.fixture(scope="module")
def http(service):
    with served(service.settings, service) as http:
        yield http


class Statuses(Watcher):
    def __init__(self):
        self.heard = []

    def status(self, values):
        self.heard.append(values)

    def progress(self, done, total, unit):
        self.heard.append(done)


@pytest.mark.parametrize("service", ["packed"], indirect=True)
class TestThroughAServer:
    @pytest.mark.parametrize("position", ["mean", "all"])
    def test_the_client_gives_the_same_arrays_from_either_encoding(self, http, service, position):
        options = SAMPLED | {"position": position, "return_prompt_state": True}
        expected = ask(service, PROMPTS, **options)
        with Client(http.url, rows_per_part=3) as client:
            for encoding in ("base64", "safetensors"):
                result = client.generate(PROMPTS, encoding=encoding, **options)
                assert (result.positions, result.generated) == (expected.get("positions"), expected["generated"])
                assert difference(result.prompt_hidden, expected["prompt_hidden"]) < TOLERANCE
                for row in range(6):
                    assert difference(result.hidden[row], expected["hidden"][row]) < TOLERANCE
                    assert difference(result.hidden_by_layer[2][row], expected["hidden_by_layer"]["2"][row]) < TOLERANCE
        refused = http.post(
            "/predict", json={"inputs": "Hi", "stream": True, "parameters": {"encoding": "safetensors"}}
        )
        assert refused.status_code == 422

    def test_collect_states_the_size_and_stores_tokens_in_sixteen_bits(self, http, service, model, tmp_path):
        texts = ["A cat sat.", "Hi", "It was the best of times."]
        source = tmp_path / "in.csv"
        source.write_text("text,label\n" + "".join(f"{text},1\n" for text in texts))
        states = {"position": "all", "every": 2, "layers": [2], "store_dtype": "float16"}
        collect(input_file=source, output=tmp_path / "store", url=http.url, watcher=(watcher := Statuses()), **states)
        store, stock = StateStore(tmp_path / "store"), Stock.of(model)
        written = sum(store.manifest.files[name].bytes for name in store.state_files)
        assert watcher.heard[0]["size_bytes"] == pytest.approx(written, rel=0.1)
        assert (store.tokens(2).dtype, store.origin.position) == (np.float16, "final")
        for row, text in enumerate(texts):
            expected = stock.states(stock.tokenizer.encode(text))[2]
            kept = store.tokens(2)[slice(*store.token_offsets[row : row + 2])]
            places = [*range(1, len(expected) - 1, 2), -1]
            assert difference(kept, expected[places]) < expected.abs().max() / 1000
            assert (store.layer(2)[row] == kept[-1]).all()
