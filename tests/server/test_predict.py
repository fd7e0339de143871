import base64

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, ValidationError

from tests.server.serving import FRANCE, PARIS, events
from tests.support.models import SMOL
from tests.support.stock import Stock


@pytest.fixture
def hub(smol_server):
    return InferenceClient(smol_server, token="unused")


def test_many_forks_in_one_step_draw_what_each_input_draws_alone(scripted):
    def drawn(inputs, seed):
        parameters = {"n": 100, "temperature": 3, "max_new_tokens": 1, "seed": seed, "return_token_ids": True}
        return scripted.post("/predict", json={"inputs": inputs, "parameters": parameters}).json()["token_ids"]

    assert drawn([[10], [20], [30]], [1, 2, 3]) == [ids for at in (1, 2, 3) for ids in drawn([[10 * at]], [at])]


def test_the_reply_holds_stocks_state_on_both_paths(smol_http):
    body = {"inputs": FRANCE, "parameters": {"max_new_tokens": 32, "return_token_ids": True}}
    for path in ("/predict", "/"):
        reply = smol_http.post(path, json=body).json()
        fixed = {key: reply[key] for key in ("generated", "n_tokens", "hit_cap", "layer", "normalized")}
        assert fixed == {"generated": [PARIS], "n_tokens": [8], "hit_cap": [0], "layer": 30, "normalized": False}
        expected = Stock.of(SMOL).states(reply["prompt_token_ids"][0] + reply["token_ids"][0])[-1][-1]
        assert np.abs(reply["hidden"][0] - expected.numpy()).max() <= 1e-3


def test_a_reply_of_many_chunks_equals_the_services_own(scripted, scripted_service):
    body = {"inputs": [[token] for token in range(2000)], "parameters": {"mode": "embed", "layers": [0, -1]}}
    response = scripted.post("/predict", json=body)
    assert response.headers["transfer-encoding"] == "chunked"
    assert response.json() == scripted_service.predict(body)


def test_floats_and_base64_hold_the_same_numbers(scripted):
    floats, packed = (
        scripted.post("/predict", json={"inputs": "Hi", "parameters": {"encoding": encoding}}).json()["hidden"][0]
        for encoding in ("float", "base64")
    )
    assert floats == np.frombuffer(base64.b64decode(packed), "<f4").tolist()


def test_text_generation_plain_and_with_details(hub):
    assert hub.text_generation(FRANCE, max_new_tokens=32) == PARIS
    output = hub.text_generation(FRANCE, max_new_tokens=3, details=True)
    assert output.generated_text == "".join(token.text for token in output.details.tokens) == "The capital of"
    assert (output.details.finish_reason, output.details.generated_tokens) == ("length", 3)
    assert output.hit_cap == [1] and len(output.hidden[0]) == 576


@pytest.mark.parametrize(("stop", "expected"), [("tal of Fr", "The capi"), ("Paris.!", PARIS)])
def test_streamed_text_generation_joins_to_the_plain_text(hub, stop, expected):
    assert hub.text_generation(FRANCE, stop=[stop]) == expected
    *_, last = stream = list(hub.text_generation(FRANCE, stop=[stop], stream=True, details=True))
    assert "".join(event.token.text for event in stream if not event.token.special) == expected
    assert last.generated_text == expected and last.details.generated_tokens == len(stream)


def test_streamed_characters_and_reasoning_markers_arrive_whole(scripted):
    pieces = list(InferenceClient(scripted.url, token="unused").text_generation("Hi", stream=True))
    assert "".join(pieces) == "<think>Two and two</think>Four 🦜語!"
    assert "" in pieces[:-1], "some token should hold only part of a character"


@pytest.mark.parametrize("cap", [0, 8, 64])
def test_the_last_event_of_a_stream_holds_the_plain_reply(scripted, cap):
    body = {"inputs": ["Hi", "Hello there"], "parameters": {"n": 2, "max_new_tokens": cap}}
    plain = scripted.post("/predict", json=body).json()
    stream = events(scripted.post("/predict", json=body | {"stream": True}))
    assert {key: stream[-1][key] for key in plain} == plain
    assert not any("hidden" in event for event in stream[:-1])
    joined = ["".join(event["token"]["text"] for event in stream if event["index"] == row) for row in range(4)]
    assert joined == plain["generated"]


def test_the_hub_client_raises_its_own_error_for_a_bad_parameter(hub):
    with pytest.raises(ValidationError, match="watermark"):
        hub.text_generation(FRANCE, watermark=True)


def test_feature_extraction_gives_raw_states(smol_server):
    client, stock = InferenceClient(f"{smol_server}/embed", token="unused"), Stock.of(SMOL)
    texts = ["A cat sat.", "A much longer sentence, about a dog that ran."]
    expected = np.stack([stock.states(stock.tokenizer.encode(text))[-1][-1] for text in texts])
    assert np.abs(client.feature_extraction(texts) - expected).max() <= 1e-3
    assert np.abs(client.feature_extraction(texts[0], normalize=False) - expected[:1]).max() <= 1e-3
    with pytest.raises(HfHubHTTPError, match="normalize: not supported"):
        client.feature_extraction(texts, normalize=True)


def test_chat_completion_plain_and_streamed(hub):
    messages = [{"role": "user", "content": FRANCE}]
    (choice,) = hub.chat_completion(messages, extra_body={"return_hidden": True}).choices
    assert (choice.message.content, choice.hit_cap, len(choice.hidden)) == (PARIS, 0, 576)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in hub.chat_completion(messages, stream=True)) == PARIS
    )
