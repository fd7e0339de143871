"""The sampling options, prefill and JSON schemas."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import jsonschema
import pytest
import torch

from lasttoken.core.errors import InvalidInput, TooLarge
from lasttoken.model.grammar import Follower
from tests.support.models import END, SMOL, THINK_END, byte_tokenizer, save_tiny
from tests.support.random_verifier import write_verifier
from tests.support.services import ask, assert_exact_states, service_on
from tests.support.stock import Stock

FRANCE = "What is the capital of France?"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}, {"type": "null"}]},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "犬", 3]}},
}


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    with service_on(save_tiny(folder / "model", "llama"), data_dir=folder, kernels="torch") as service:
        yield service


def test_penalties_give_the_tokens_of_a_stock_forward_with_vllms_rule(tiny):
    options = {"frequency_penalty": 0.3, "presence_penalty": -0.8, "max_new_tokens": 40, "ignore_eos": True}
    reply = ask(tiny, ["Hi", "A longer prompt"], n=2, **options)
    stock = Stock.of(reply["model"])
    for prompt, answer in zip(reply["prompt_token_ids"], reply["token_ids"], strict=True):
        logits = stock.logits(prompt + answer)[len(prompt) - 1 : -1]
        each = torch.nn.functional.one_hot(torch.tensor(answer), logits.shape[1])
        counts = each.cumsum(0) - each
        assert answer == (logits - 0.3 * counts + 0.8 * (counts > 0)).argmax(-1).tolist()
        assert answer != logits.argmax(-1).tolist()


def test_bias_min_tokens_and_end_tokens_are_as_in_transformers(smol):
    stock = Stock.of(SMOL)
    prompt, (paris,), (of,) = stock.chat_ids(FRANCE), stock.tokenizer.encode(" Paris"), stock.tokenizer.encode(" of")
    for ours, theirs in [
        ({"logit_bias": {str(paris): -100}}, {"sequence_bias": {(paris,): -100.0}}),
        ({"min_tokens": 9}, {"min_new_tokens": 9}),
        ({"stop_token_ids": [of]}, {"eos_token_id": [2, of]}),
        ({"ignore_eos": True}, {"eos_token_id": 0}),
    ]:
        (answer,) = ask(smol, FRANCE, max_new_tokens=10, **ours)["token_ids"]
        assert answer == stock.greedy(prompt, 10, **theirs)
        assert stock.tokenizer.decode(answer) != "The capital of France is Paris.<|im_end|>"
    reply = ask(smol, FRANCE, stop_token_ids=[of])
    assert (reply["generated"], reply["hit_cap"]) == (["The capital"], [0])
    assert_exact_states(reply, stock)


def test_a_stop_string_counts_only_after_min_tokens(tiny):
    (letter,) = byte_tokenizer().encode("a", add_special_tokens=False)
    reply = ask(tiny, "Hi", logit_bias={letter: 100}, stop="aa", min_tokens=5)
    assert (reply["generated"], reply["n_tokens"]) == (["aaaa"], [6])


def test_a_prefill_is_continued_as_in_transformers(smol):
    stock = Stock.of(SMOL)
    messages = [{"role": "user", "content": FRANCE}, {"role": "assistant", "content": "Ahoy! It be"}]
    prompt = stock.tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    reply = ask(smol, messages, continue_final_message=True, add_generation_prompt=False, max_new_tokens=5)
    assert (reply["prompt_token_ids"], reply["token_ids"]) == ([prompt], [stock.greedy(prompt, 5)])
    assert "warning" not in reply
    assert "continue_final_message" in ask(smol, messages, max_new_tokens=0)["warning"]


def test_best_of_returns_the_likeliest_or_the_verifiers_best(tiny):
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 4, "logit_bias": {END: 5}}
    write_verifier(tiny.settings.data_dir / "verifiers" / "judge", ask(tiny, "Hi", max_new_tokens=1))
    every = ask(tiny, ["Hi", "Ho"], n=8, logprobs=True, verifier="judge", **options)
    assert None in every["score"]
    merits = {None: list(map(fmean, every["logprobs"])), "judge": [-1 if s is None else s for s in every["score"]]}
    for verifier, merit in merits.items():
        best = [row for at in (0, 8) for row in sorted(range(at, at + 8), key=lambda row: -merit[row])[:3]]
        reply = ask(tiny, ["Hi", "Ho"], n=3, best_of=8, verifier=verifier, **options)
        assert reply["token_ids"] == [every["token_ids"][row] for row in best]
        assert_exact_states(reply, Stock.of(reply["model"]))


def test_200_sampled_answers_follow_their_schema_and_have_exact_states(tiny):
    reply = ask(tiny, "Hi", n=200, temperature=1, seed=0, **under(PERSON))
    assert reply["hit_cap"] == [0] * 200 and len(set(reply["generated"])) > 150
    for text in reply["generated"]:
        jsonschema.validate(json.loads(text), PERSON)
    assert_exact_states(reply, Stock.of(reply["model"]))


@pytest.mark.parametrize(
    "options",
    [
        {"response_format": {"type": "json_object", "schema": {"const": [1]}}},
        {"grammar": {"type": "json", "value": {"const": [1]}}},
        {"grammar": {"type": "json_schema", "value": {"name": "one", "schema": {"const": [1]}}}},
        {"grammar": {"type": "json", "value": '{"const": [1]}'}},
        under({"const": [1]}) | {"min_tokens": 9, "top_k": 2, "temperature": 1, "logit_bias": {END: -100}},
    ],
)
def test_a_schema_is_read_as_each_client_sends_it(tiny, options):
    assert ask(tiny, "Hi", **options)["generated"] == ["[1]"]


def test_json_mode_gives_an_object(smol):
    reply = ask(smol, f"{FRANCE} Answer in JSON.", response_format={"type": "json_object"}, max_new_tokens=40)
    assert isinstance(json.loads(reply["generated"][0]), dict)


def test_reasoning_that_the_template_opened_comes_before_the_json(tiny):
    options = {"enable_thinking": True, "logit_bias": {THINK_END: 4}, "temperature": 1, "seed": 0, "n": 8}
    parts = [text.split("</think>") for text in ask(tiny, "Hi", **options, **under({"const": [1]}))["generated"]]
    assert all(json.loads(answer) == [1] for _, answer in parts) and any(reasoning for reasoning, _ in parts)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nothing"},
        {"$ref": "#/$defs/absent"},
        {"$ref": "#"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        [],
    ],
    ids=lambda schema: str(schema)[:40],
)
def test_a_schema_that_cannot_be_enforced_is_refused(tiny, schema):
    with pytest.raises(InvalidInput) as refusal:
        ask(tiny, "Hi", **under(schema))
    assert refusal.value.field == "parameters.response_format" and len(str(refusal.value)) < 400


def linked(count, link):
    definitions = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): {"type": "null"}}}


@pytest.mark.parametrize(
    ("link", "most"),
    [(lambda to: to, 512), (lambda to: {"items": to}, 341), (lambda to: {"anyOf": [to, {"type": "null"}]}, 341)],
)
def test_a_chain_of_references_is_refused_before_it_overflows_the_stack(tiny, link, most):
    assert ask(tiny, "Hi", max_new_tokens=2, **under(linked(most, link)))["n_tokens"] == [2]
    with pytest.raises(TooLarge, match="limit of 1024"):
        ask(tiny, "Hi", **under(linked(most + 1, link)))


def test_a_schemas_size_is_limited_and_a_reference_counts_once(tiny):
    for schema in ({"description": "a" * 2**18}, {"properties": {str(at): {} for at in range(5001)}}):
        with pytest.raises(TooLarge, match="limit of"):
            ask(tiny, "Hi", **under(schema))
    many = {"prefixItems": [{"$ref": "#/$defs/pet"}] * 2000, "$defs": PERSON["$defs"]}
    assert ask(tiny, "Hi", max_new_tokens=1, **under(many))["n_tokens"] == [1]


def test_a_grammar_that_fails_midway_fails_only_its_request(tiny, monkeypatch):
    allowed = Follower.allowed
    # An end token in mid-string puts llguidance into its error state, as running out of its limits does.
    monkeypatch.setattr(
        Follower, "allowed", lambda self, answer: allowed(self, [*answer[:3], *[END] * len(answer[3:])])
    )
    options = {"max_new_tokens": 150, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, tiny, "Hi", **options)
        with pytest.raises(InvalidInput, match="response_format: the schema cannot be followed"):
            ask(tiny, "Hi", n=2, **under(PERSON))
    assert other.result()["token_ids"] == ask(tiny, "Hi", **options)["token_ids"]
