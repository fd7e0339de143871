import pytest

from lasttoken.server.routers.openai.reasoning import ReasoningSplitter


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
