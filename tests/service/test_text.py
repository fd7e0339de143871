"""The text and the flags."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lasttoken.api.request import Parameters, PredictRequest
from lasttoken.core.errors import ContextExceeded
from lasttoken.service.results import Extras
from tests.support.models import END, GPT2, SMOL, THINK, THINK_END, TURN_END, byte_tokenizer, save_tiny
from tests.support.services import ask, assert_exact_states, script, service_on
from tests.support.stock import Stock

FRANCE = "What is the capital of France?"
STORY = "Tell me a story."


def ids(text):
    return byte_tokenizer()(text, add_special_tokens=False).input_ids


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Says "abab…" after an "a", and ends after a "z". Its context is 256."""
    path = save_tiny(tmp_path_factory.mktemp("endless"), "llama", edit=script(*ids("z"), END, *ids("aba")))
    with service_on(path) as service:
        yield service


def test_the_cap_flag_is_not_guessed_from_the_count(smol):
    replies = [ask(smol, FRANCE, max_new_tokens=cap) for cap in (7, 8, 9, 10)]
    assert [reply["hit_cap"][0] for reply in replies] == [1, 0, 0, 0]
    assert [reply["finish_reason"][0] for reply in replies] == ["length", "eos_token", "eos_token", "eos_token"]
    assert {reply["generated"][0] for reply in replies} == {"The capital of France is Paris."}


def test_running_out_of_context_is_flagged_only_where_it_happens(endless):
    reply = ask(endless, [ids("a" * 250), ids("z" * 250)])
    assert (reply["generated"], reply["n_tokens"], reply["hit_cap"]) == (["bababa", ""], [6, 1], [1, 0])
    assert_exact_states(reply, Stock.of(reply["model"]))


def test_an_input_is_never_cut_silently(endless):
    reply = ask(endless, [ids("a" * 9), ids("a" * 10), ids("a" * 11)], mode="embed", max_length=10)
    assert (reply["n_tokens"], reply["hit_cap"]) == ([9, 10, 10], [0, 0, 1])
    reply = ask(endless, ["ab" * 200, "ab" * 10**7], mode="embed")
    assert (reply["n_tokens"], reply["hit_cap"]) == ([256, 256], [1, 1])
    assert reply["prompt_token_ids"][0] == reply["prompt_token_ids"][1]
    assert_exact_states(reply, Stock.of(reply["model"]))
    with pytest.raises(ContextExceeded, match=r"inputs\[1\].* 300 .* 256"):
        ask(endless, [ids("a"), ids("a" * 300)])
    with pytest.raises(ContextExceeded, match=r"300 .* 256"):
        endless.submit(PredictRequest(inputs=[[9] * 300], parameters=Parameters(mode="embed")), Extras(refuse_cut=True))


def test_truncate_keeps_the_end_of_a_prompt(endless):
    assert ask(endless, "b" * 10**6 + "xyz", chat=False, truncate=3)["prompt_token_ids"] == [[0, *ids("yz")]]


def test_n_counts_at_temperature_zero_and_rows_are_grouped_by_prompt(smol):
    generated = ask(smol, [FRANCE, STORY], n=3, max_new_tokens=4)["generated"]
    assert generated == [generated[0]] * 3 + [generated[3]] * 3
    assert generated[0] == "The capital of France" != generated[3]


def test_the_checkpoints_own_sampling_defaults_do_not_apply(tmp_path):
    def flat(model):
        model.lm_head.weight.mul_(2**-7)
        model.generation_config.update(do_sample=True, top_k=5, temperature=0.01)

    with service_on(save_tiny(tmp_path, "llama", edit=flat)) as service:
        for options in ({"temperature": 1}, {"do_sample": True}):
            tokens = ask(service, "Hi", n=200, max_new_tokens=1, seed=0, **options)["token_ids"]
            assert len({token for (token,) in tokens}) > 100
        assert len({token for (token,) in ask(service, "Hi", n=9, max_new_tokens=1)["token_ids"]}) == 1


def test_a_seed_gives_the_same_text_alone_and_under_load(smol):
    def tell(seed):
        return ask(smol, STORY, temperature=1, seed=seed, n=2, max_new_tokens=12)["generated"]

    alone = tell(7)
    with ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(tell, [None, 8, 7, None, 2**64 - 1, 7]))
    assert loaded[2] == loaded[5] == alone != loaded[1]
    assert alone[0] != alone[1]
    assert ask(smol, [FRANCE, STORY], temperature=1, seed=[1, 7], n=2, max_new_tokens=12)["generated"][2:] == alone


def test_reasoning_and_its_markers_are_kept_and_any_end_token_ends(tmp_path):
    words = [*ids("\n"), THINK, *ids("x"), THINK_END, *ids("y"), TURN_END]
    with service_on(save_tiny(tmp_path, "llama", edit=script(*words), eos_token_id=[END, TURN_END])) as service:
        reply = ask(service, "Hi")
        assert (reply["generated"], reply["finish_reason"]) == (["<think>x</think>y"], ["eos_token"])
        opened = ask(service, "Hi", enable_thinking=True)
        assert (opened["prompt_token_ids"][0][-1], opened["generated"]) == (THINK, ["x</think>y"])


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("tal of Fr", "The capi", "stop_sequence"),
        ("Paris.!", "The capital of France is Paris.", "eos_token"),
        (["nce", "of Fra"], "The capital ", "stop_sequence"),
    ],
)
def test_stop_strings(smol, stop, text, reason):
    reply = ask(smol, FRANCE, stop=stop)
    assert (reply["generated"], reply["finish_reason"], reply["hit_cap"]) == ([text], [reason], [0])


def test_a_repetition_penalty_in_a_mixed_batch_equals_stock_alone(smol):
    stock = Stock.of(SMOL)
    reply = ask(smol, ["Hi", f"{STORY} Make it long, with a cat and a dog."], repetition_penalty=1.6, max_new_tokens=10)
    for prompt, answer in zip(reply["prompt_token_ids"], reply["token_ids"], strict=True):
        assert answer == stock.greedy(prompt, 10, repetition_penalty=1.6)


def test_a_string_that_is_already_templated_is_not_wrapped_again(smol):
    prompt = Stock.of(SMOL).chat_ids(FRANCE)
    assert ask(smol, smol.text.decode(prompt), max_new_tokens=1)["prompt_token_ids"] == [prompt]
    assert "send messages" in ask(smol, "Hi", mode="embed", chat=True)["warning"]
    assert len(ask(smol, smol.text.decode(prompt), max_new_tokens=1, chat=True)["prompt_token_ids"][0]) > len(prompt)


def test_a_model_with_no_template_takes_text_raw_unless_chat_is_demanded():
    stock = Stock.of(GPT2)
    with service_on(GPT2) as service:
        reply = ask(service, "The cat sat on the", max_new_tokens=6, return_full_text=True)
        with pytest.raises(ValueError, match="no chat template"):
            ask(service, "Hi", chat=True)
    prompt = stock.tokenizer("The cat sat on the").input_ids
    assert reply["generated_text"] == stock.tokenizer.decode(prompt + stock.greedy(prompt, 6))
