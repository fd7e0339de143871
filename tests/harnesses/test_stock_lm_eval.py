"""lm-eval's own API back ends, given nothing but the server's URL."""

import pytest

from tests.support.models import SMOL

pytestmark = pytest.mark.slow


def responses(results, task):
    return [response for record in results["samples"][task] for (response,) in record["resps"]]


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "num_concurrent": 2}], ids=["defaults", "batched"])
def test_loglikelihoods_equal_the_hf_back_ends_twice_over(smol_server, run_lm_eval, by_hf, options):
    # No such model exists, so the tokenizer can only be the server's.
    arguments = {"base_url": f"{smol_server}/v1/completions", "model": "any name", **options}
    for _ in range(2):  # the second run finds its prompts in the prefix cache
        results = run_lm_eval("local-completions", "choices", "cloze", "prose", model_args=dict(arguments))
        for task in ("choices", "cloze"):
            logprobs, greedy = zip(*responses(results, task), strict=True)
            expected_logprobs, expected_greedy = zip(*responses(by_hf(task), task), strict=True)
            assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
            assert greedy == expected_greedy
            assert set(greedy) == {True, False}
        assert responses(results, "prose") == pytest.approx(responses(by_hf("prose"), "prose"), abs=1e-3)


def test_completions_generate_what_the_hf_back_end_does(smol_server, run_lm_eval, by_hf):
    arguments = {"base_url": f"{smol_server}/v1/completions", "model": "any name", "batch_size": 4}
    generated = responses(run_lm_eval("local-completions", "capitals", model_args=arguments), "capitals")
    assert generated == responses(by_hf("capitals"), "capitals")
    assert generated[:2] == [" Paris", " Tokyo"]


@pytest.mark.parametrize(
    ("back_end", "route", "options"),
    [
        ("local-chat-completions", "chat/completions", {"num_concurrent": 4}),
        ("local-completions", "completions", {"tokenizer_backend": "huggingface", "batch_size": 4}),
    ],
)
def test_chats_generate_what_the_hf_back_end_does(smol_server, run_lm_eval, by_hf, back_end, route, options):
    arguments = {"base_url": f"{smol_server}/v1/{route}", "model": SMOL, **options}
    chat = {"apply_chat_template": True, "num_fewshot": 1, "limit": 2}
    generated = responses(run_lm_eval(back_end, "capitals", model_args=arguments, **chat), "capitals")
    assert generated == responses(by_hf("capitals", **chat), "capitals")
    assert all(generated)
