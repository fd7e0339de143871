import json

import pytest

from bench.questions import ROWS_NEEDED, Question, read_questions
from bench.workloads import Workload, build_workloads
from lasttoken.core.errors import InvalidInput

ROWS = [Question(f"q{number}é", f"a{number}") for number in range(ROWS_NEEDED)]
LINES = [json.dumps(vars(row), ensure_ascii=False) for row in ROWS]


def encode(text, chat):
    return [0] * chat + list(text.encode())


def test_workloads_take_their_rows_and_settings():
    found = build_workloads(ROWS, encode)
    shapes = {name: (len(w.texts), w.chat, w.n, w.temperature, w.max_new_tokens) for name, w in found.items()}
    assert shapes == {
        "answers": (64, True, 1, 0, 256),
        "best-of-8": (8, True, 8, 0.8, 128),
        "few-shot": (32, False, 1, 0, 32),
        "embed": (128, False, 1, 0, 0),
        "single": (1, True, 1, 0, 128),
        "reasoning": (1, True, 8, 0.8, 2048),
        "callers": (32, True, 1, 0, 64),
    }
    shots = "".join(f"Question: q{number}é\nAnswer: a{number}\n\n" for number in range(ROWS_NEEDED - 5, ROWS_NEEDED))
    firsts = ["q0é", "q64é", f"{shots}Question: q72é\nAnswer:", "q104é\na104", "q232é", "q233é", "q0é"]
    assert [workload.texts[0] for workload in found.values()] == firsts
    assert bytes(found["few-shot"].shared_prefix).decode() == f"{shots}Question: q"


def test_warm_up_shares_neither_rows_nor_examples():
    found = build_workloads(ROWS, encode)
    timed = {text for workload in found.values() for text in workload.texts}
    assert not timed & {text for workload in found.values() for text in workload.warm_up.texts}
    assert found["few-shot"].warm_up.texts[0][:20] != found["few-shot"].texts[0][:20]


def test_a_share_takes_fewer_rows_or_shorter_reasoning():
    found = build_workloads(ROWS, encode, share=0.25)
    assert [len(workload.row_prompts) for workload in found.values()] == [16, 16, 8, 32, 1, 8, 32]
    assert [workload.max_new_tokens for workload in found.values()] == [256, 128, 32, 0, 128, 512, 64]
    capped = build_workloads(ROWS, encode, max_new_tokens=40)
    assert [workload.max_new_tokens for workload in capped.values()] == [40, 40, 32, 0, 40, 40, 40]


def test_shared_prefix_leaves_each_prompt_a_token():
    assert Workload("w", [], prompts=[[1, 2, 3], [1, 2, 3, 4]]).shared_prefix == [1, 2]


def test_data_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes("\r\n\r\n".join(LINES).replace('"question"', '"Question"').encode("utf-8-sig"))
    assert read_questions(path) == ROWS


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["My questions", *LINES], "line 1 is not JSON"),
        ([*LINES[:2], '{"question": "q"}'], 'line 3 needs the strings "question" and "answer"'),
        (LINES[:5], "has 5 rows, and the workloads need 700"),
    ],
)
def test_bad_data_names_the_cause(tmp_path, lines, message):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(InvalidInput, match=message):
        read_questions(path)
