import re

import pytest

from lasttoken.core.errors import InvalidInput


def with_parameters(**parameters):
    return {"inputs": "Hi", "parameters": parameters}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ([], "body"),
        ({}, "inputs"),
        *(({"inputs": inputs}, "inputs") for inputs in (None, "", [], 5, {"text": "a"}, "a\ud800", "word " * 9000)),
        *(({"inputs": ["a", item]}, "inputs[1]") for item in ("", [], None, 7, [1.5], [True], [-1], [49152], [10**30])),
        ({"inputs": [[{"role": "user"}]]}, "inputs[0][0].content"),
        ({"inputs": [[{"role": "user", "content": "\udfff"}]]}, "inputs[0][0].content"),
        ({"inputs": "Hi", "parameter": {}}, "parameter"),
        ({"inputs": "Hi", "stream": True}, "stream"),
        (with_parameters(mode="embedd"), "embedd"),
        (with_parameters(max_new_token=5), "max_new_token"),
        *((with_parameters(max_new_tokens=value), "max_new_tokens") for value in (-1, 1.5, "many", True, [1])),
        *((with_parameters(temperature=value), "temperature") for value in (-1, float("nan"), float("inf"), "inf")),
        *((with_parameters(n=value), "parameters.n") for value in (0, 10**6)),
        *((with_parameters(layers=value), "layers") for value in ([31], [-32], 3)),
        *((with_parameters(stop=value), "stop") for value in ([""], ["a"] * 65, "a" * 1025, ["\ud800"])),
        *((with_parameters(seed=value), "seed") for value in (-1, 2**64, [1, 2])),
        (with_parameters(top_p=0), "top_p"),
        *(
            (with_parameters(logit_bias=value), "logit_bias")
            for value in ({"a": 1}, {"1": 101}, {-1: 1}, {10**6: 1}, [1])
        ),
        *((with_parameters(stop_token_ids=value), "stop_token_ids") for value in ([-1], [10**6], ["a"], [True])),
        *((with_parameters(best_of=value, n=3), "best_of") for value in (0, 2, 257)),
        (with_parameters(min_tokens=9, max_new_tokens=8), "min_tokens"),
        (with_parameters(min_p=1.5), "min_p"),
        (with_parameters(watermark=True), "watermark"),
        (with_parameters(final_nrom=False), "final_nrom"),
        (with_parameters(continue_final_message=True), "continue_final_message"),
        (with_parameters(continue_final_message=True, add_generation_prompt=True), "add_generation_prompt"),
        (with_parameters(chat_template_kwargs={"name": "\ud800"}), "chat_template_kwargs"),
        (with_parameters(tools=[{"function": {"name": "add"}}]), "tools"),
        (with_parameters(grammar={"type": "regex", "value": "a+"}), "regex"),
        (with_parameters(response_format={"type": "json_object"}, ignore_eos=True), "ignore_eos"),
        (with_parameters(answers=["a"]), "answers"),
        (with_parameters(mode="embed", answers=["a", "b"]), "answers"),
        (with_parameters(mode="embed", answers=[[10**6]]), "answers[0]"),
        (with_parameters(mode="embed", n=2), "n must be 1"),
        (with_parameters(verifier="absent"), "absent"),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_bad_input_is_refused_by_name(smol, body, named):
    with pytest.raises(InvalidInput, match=re.escape(named)):
        smol.predict(body)


def test_null_is_the_default_and_numbers_may_be_strings(smol):
    reply = smol.predict(with_parameters(max_new_tokens="3", temperature="0", n=None, mode=None, chat=None, stop=None))
    assert reply == smol.predict(with_parameters(max_new_tokens=3))
    assert smol.predict({"inputs": "What is the capital of France?", "parameters": None})["n_tokens"] == [8]
