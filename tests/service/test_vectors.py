"""Which vector comes back: the token, the layer and the norm."""

import base64

import numpy as np
import pytest
import torch

from tests.support.models import BEGIN, GPT2, SMOL, TURN_END, byte_tokenizer, save_tiny
from tests.support.services import ask, assert_exact_states, script, service_on
from tests.support.stock import TOLERANCE, Stock, difference

FRANCE = "What is the capital of France?"
TEXTS = ["Hi", "The cat sat on the mat.", "It was the best of times, it was the worst of times, it was late."]


@pytest.fixture(scope="module")
def stock():
    return Stock.of(SMOL)


@pytest.fixture(scope="module")
def france(smol, stock):
    """The prompt's ids, the answer's, and stock's states over both."""
    prompt = stock.chat_ids(FRANCE)
    answer = stock.greedy(prompt, 20)
    return prompt, answer, stock.states(prompt + answer)


def test_the_reply_has_the_fixed_keys_and_plain_values(smol):
    reply = smol.predict({"inputs": FRANCE, "parameters": {"max_new_tokens": 32}})
    assert reply["generated"] == ["The capital of France is Paris."]
    assert (reply["n_tokens"], reply["hit_cap"], reply["layer"], reply["normalized"]) == ([8], [0], 30, False)
    assert [type(reply["hit_cap"][0]), type(reply["hidden"][0][0]), len(reply["hidden"][0])] == [int, float, 576]
    assert (reply["position"], reply["final_norm"], reply["dtype"], reply["model"]) == ("final", True, "float32", SMOL)


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_texts_of_different_lengths_each_equal_their_own_forward_and_keep_their_norm(smol, name):
    reference = Stock.of(name)
    if name == SMOL:
        reply = ask(smol, TEXTS, mode="embed")
    else:
        with service_on(name) as service:
            reply = ask(service, TEXTS, mode="embed")
    assert reply["prompt_token_ids"] == reference.tokenizer(TEXTS).input_ids
    assert reply["n_tokens"] == [len(ids) for ids in reply["prompt_token_ids"]]
    assert "generated" not in reply
    assert_exact_states(reply, reference)
    assert np.linalg.norm(reply["hidden"], axis=1).min() > 5


def test_a_prompt_that_holds_the_pad_token_is_read_whole(smol, stock, france):
    assert stock.tokenizer.pad_token_id in france[0]
    assert_exact_states(ask(smol, [france[0], [5, 6]], mode="embed"), stock)


def test_each_position_is_its_own_token_and_the_reply_says_which(smol, france):
    prompt, _, states = france
    for position, index in (("final", -1), ("text", -2), ("prompt", len(prompt) - 1)):
        reply = ask(smol, FRANCE, position=position, return_prompt_state=True, n=2)
        assert reply["position"] == position
        assert difference(reply["hidden"][1], states[-1][index]) <= TOLERANCE
        assert difference(reply["prompt_hidden"], states[-1][None, len(prompt) - 1]) <= TOLERANCE
    assert difference(states[-1][-1], states[-1][-2]) > 1


@pytest.mark.parametrize(
    ("ending", "final", "text"),
    [
        ({"max_new_tokens": 3}, 3, 3),
        ({"max_new_tokens": 0}, 0, 0),
        ({"stop": "tal of Fr"}, 4, 1),
        ({"stop": " of"}, 3, 2),
        ({"stop": "The"}, 1, 0),
        ({"stop": "Paris.!"}, 8, 7),
        ({"stop": " of France!", "max_new_tokens": 4}, 4, 4),
    ],
)
def test_positions_after_a_cap_or_a_stop_string(smol, france, ending, final, text):
    prompt, _, states = france
    for position, generated in (("final", final), ("text", text)):
        reply = ask(smol, FRANCE, position=position, **ending)
        assert difference(reply["hidden"][0], states[-1][len(prompt) - 1 + generated]) <= TOLERANCE


def test_the_last_layer_is_after_the_final_norm_unless_asked(smol, stock, france):
    states = france[2]
    reply = ask(smol, FRANCE, layers=[30, -1, 0, -31, 7])
    for layer, rows in reply["hidden_by_layer"].items():
        assert difference(rows[0], states[int(layer)][-1]) <= TOLERANCE
    raw = ask(smol, FRANCE, final_norm=False, layers=[30])
    assert (raw["final_norm"], raw["hidden_by_layer"]["30"]) == (False, raw["hidden"])
    assert difference(raw["hidden"][0], states[-1][-1]) > 10
    with torch.no_grad():
        assert difference(stock.model.model.norm(torch.tensor(raw["hidden"][0])), states[-1][-1]) <= TOLERANCE


@pytest.mark.parametrize("position", ["final", "text", "prompt"])
def test_embed_reproduces_a_generated_vector_and_its_logprobs(smol, position):
    options = {"position": position, "logprobs": True}
    generated = ask(smol, FRANCE, **options)
    for answers in (generated["generated"], generated["token_ids"]):
        embedded = ask(smol, [FRANCE], mode="embed", answers=answers, **options)
        assert (embedded["token_ids"], embedded["greedy"]) == (generated["token_ids"], [True])
        assert difference(embedded["hidden"], generated["hidden"]) <= TOLERANCE
        assert difference(embedded["logprobs"], generated["logprobs"]) <= TOLERANCE
    assert ask(smol, [FRANCE], mode="embed", answers=["Rome"], logprobs=True)["greedy"] == [False]


def test_embedded_messages_get_no_generation_prompt(smol, stock, france):
    prompt, answer, states = france
    messages = [
        {"role": "user", "content": FRANCE},
        {"role": "assistant", "content": "The capital of France is Paris."},
    ]
    reply = ask(smol, [messages], mode="embed", position="text")
    assert reply["prompt_token_ids"] == [prompt + answer + stock.tokenizer("\n").input_ids]
    assert difference(reply["hidden"][0], states[-1][-2]) <= TOLERANCE


def test_logprobs_survive_a_prefix_hit_and_ignore_temperature(smol, stock):
    text = " ".join(TEXTS * 2)
    expected = stock.logprobs(stock.tokenizer(text).input_ids)
    for _ in range(2):
        assert difference(ask(smol, text, mode="embed", logprobs=True)["logprobs"][0], expected) <= TOLERANCE
    hot = ask(smol, FRANCE, temperature=2, repetition_penalty=1.5, seed=1, max_new_tokens=5, logprobs=True)
    expected = stock.logprobs(hot["prompt_token_ids"][0] + hot["token_ids"][0])[-hot["n_tokens"][0] :]
    assert difference(hot["logprobs"][0], expected) <= TOLERANCE


def test_base64_is_little_endian_float32(smol):
    floats, packed = (ask(smol, "Hi", mode="embed", encoding=encoding) for encoding in ("float", "base64"))
    assert np.frombuffer(base64.b64decode(packed["hidden"][0]), "<f4").tolist() == floats["hidden"][0]


def test_one_begin_token_in_raw_text_and_after_a_template_and_none_added_to_ids(tmp_path):
    path = save_tiny(tmp_path, "llama")
    templated = byte_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    with service_on(path) as service:
        raw = ask(service, "Hi", mode="embed")
        assert raw["prompt_token_ids"] == [byte_tokenizer()("Hi").input_ids]
        assert_exact_states(raw, Stock.of(path))
        for inputs, options in (("Hi", {}), ("Hi", {"chat": False}), (templated, {}), ([[BEGIN, 50]], {})):
            prompt = ask(service, inputs, max_new_tokens=1, **options)["prompt_token_ids"][0]
            assert (prompt[0], prompt.count(BEGIN)) == (BEGIN, 1)


def test_an_embedded_answer_ends_with_the_token_that_ends_a_turn(tmp_path):
    newline, letter = byte_tokenizer()("\nx", add_special_tokens=False).input_ids
    path = save_tiny(tmp_path, "llama", edit=script(newline, letter, TURN_END), eos_token_id=[1, TURN_END])
    with service_on(path) as service:
        generated, embedded = ask(service, "Hi"), ask(service, "Hi", mode="embed", answers=["x"])
    assert generated["token_ids"] == embedded["token_ids"] == [[letter, TURN_END]]
    assert difference(generated["hidden"], embedded["hidden"]) <= TOLERANCE
