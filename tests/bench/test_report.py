import json
from dataclasses import asdict

import pytest

from bench.__main__ import main
from bench.plan import Plan
from bench.results import Results


def speed(part, rate, runs=3):
    return {
        **{"kind": "speed", "part": part, "workload": "answers", "tokens_per_second": rate, "version": "1"},
        **{"runs": [{"seconds": 1, "tokens": rate}] * runs, "openings": [[1], [len(part)]]},
        **{"precision": "bfloat16", "startup_seconds": 2, "peak_rss": 3.5e9},
    }


def save(path, *records, **plan):
    Results("a machine", asdict(Plan(**plan)), list(records)).save(path)
    return str(path)


@pytest.fixture
def first(tmp_path):
    rates = [speed("lasttoken", 600), speed("baseline", 100, runs=1), speed("llama.cpp", 300), speed("openvino", 580)]
    return save(tmp_path / "first.json", *rates, {"kind": "failure", "part": "ctranslate2", "reason": "a | b"})


def test_report_judges_against_the_baseline_and_the_fastest_peer(first, tmp_path, capsys):
    main(["report", first, "--chart", str(tmp_path / "chart.svg")])
    report = capsys.readouterr().out
    assert "Made-up prompts" in report
    assert "| baseline | bfloat16 | 100† | 3.50 GB | 2.0 s |" in report
    assert "| the baseline | 6.00 (target 5.5: met) |" in report
    assert "| the fastest peer | 1.03 OpenVINO GenAI (target 1.1: **short**) |" in report
    assert "| the workloads | 3.50 GB | **short** |" in report
    assert "| llama.cpp | bfloat16 | 300 | 1 of 2 | 1 |" in report
    assert r"| ctranslate2 |  | a \| b |" in report
    assert "OpenVINO GenAI (bfloat16)" in (tmp_path / "chart.svg").read_text()


def test_a_later_run_replaces_its_parts_and_is_named(first, tmp_path, capsys):
    main(["report", first, save(tmp_path / "later.json", speed("ctranslate2", 1200))])
    report = capsys.readouterr().out
    assert "0.50 CTranslate2" in report
    assert "Measured in a later run: ctranslate2." in report
    assert "Not measured" not in report


def test_unlike_runs_and_newer_files_are_refused(first, tmp_path):
    with pytest.raises(SystemExit, match="differ in quick"):
        main(["report", first, save(tmp_path / "quick.json", quick=True)])
    (tmp_path / "newer.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(SystemExit, match="format version 2"):
        main(["report", str(tmp_path / "newer.json")])
