import pytest

from lasttoken.model.reasoning import Markers, ReasoningSplitter, answer_of


@pytest.mark.parametrize(
    ("prompt_end", "text", "reasoning", "answer"),
    [
        ("assistant\n", "Paris", "", "Paris"),
        ("assistant\n", "\n<think>\nHm.\n</think>\n\nParis\n", "\nHm.\n", "Paris\n"),
        ("assistant\n<think>\n", "a < b </t</think>\n  code", "a < b </t", "  code"),
        ("assistant\n<think>\n", "cut off at </thi", "cut off at </thi", ""),
        ("assistant\n", "<think>cut off", "cut off", ""),
        ("<think>\n\n</think>\n\n", "Paris", "", "Paris"),
        ("assistant\n", " <thi", "", " <thi"),
        ("assistant\n", "\n<thing> is a tag", "", "\n<thing> is a tag"),
        ("assistant\n", "Write <think>x</think>", "", "Write <think>x</think>"),
        ("assistant\n", "<think>a</think>b</think>", "a", "b</think>"),
        ("[/INST]", "[THINK]Hm.[/THINK]Paris", "Hm.", "Paris"),
    ],
)
def test_the_split_is_the_same_however_the_text_arrives(prompt_end, text, reasoning, answer):
    for size in range(1, len(text) + 1):
        splitter = ReasoningSplitter(prompt_end)
        parts = [splitter.feed(text[at : at + size], last=at + size >= len(text)) for at in range(0, len(text), size)]
        assert ["".join(side) for side in zip(*parts, strict=True)] == [reasoning, answer]


OWN = Markers(
    [{"open": ["◁think▷\n"], "close": "◁/think▷"}, {"open_pattern": r"<(?P<n>\d)>", "close_pattern": "<[.]>"}]
)


@pytest.mark.parametrize(
    ("prompt_end", "text", "answer"),
    [
        ("assistant\n<think>\n", "Paris, or maybe", ""),
        ("assistant\n<think>\n", "Paris? </reasoning> Paris", ""),
        ("assistant\n<think>\n", "Paris?</think>\n\nLyon", "Lyon"),
        ("Why? <reasoning>", "Paris", ""),
        ("", "Paris?</think>Lyon", "Lyon"),
        ("", "<seed:think>Paris", ""),
        ("", "Well. <seed:think>Paris</seed:think>Nice<think>or?</think>Lyon", "Lyon"),
        ("", "<|channel|>analysis<|message|>Paris<|end|><|channel|>final<|message|>Lyon", "Lyon"),
        ("", "◁think▷Paris", ""),
        ("◁think▷\n", "Paris", ""),
        ("◁think▷\n", "Paris◁/think▷ Lyon", "Lyon"),
        ("<7>", "Paris", ""),
        ("", "<7>Paris<.>Lyon", "Lyon"),
        ("<think>\n\n</think>\n\n", "Lyon", "Lyon"),
        ("What is <think>?\nassistant\n", "A tag", "A tag"),
    ],
)
def test_reasoning_is_never_the_answer(prompt_end, text, answer):
    assert answer_of(text, OWN.answer_start(prompt_end, text)) == answer


def test_a_prefill_can_open_or_close_the_reasoning():
    assert OWN.answer_start("", " Paris", prefill="<think>So") == 6
    assert OWN.answer_start("<think>", " Paris", prefill="So</think>It is") == 0
