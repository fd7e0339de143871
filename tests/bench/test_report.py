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
    return save(tmp_path / "first.json", *rates, {"kind": "failure", "part": "libllama", "reason": "a | b"})


def test_report_compares_against_the_baseline_and_the_fastest_peer(first, tmp_path, capsys):
    main(["report", first, "--chart", str(tmp_path / "chart.svg")])
    report = capsys.readouterr().out
    assert "Made-up prompts" in report
    assert "| baseline | bfloat16 | 100† | 3.50 GB | 2.0 s |" in report
    assert "| over the baseline | 6.00† |" in report
    assert "| over the fastest peer | 1.03 (1.03 to 1.03, 3) OpenVINO GenAI |" in report
    assert "| the workloads | 3.50 GB |" in report
    assert "| llama.cpp | bfloat16 | 300 | 1 of 2 | 1 |" in report
    assert r"| libllama |  | a \| b |" in report
    assert "OpenVINO GenAI (bfloat16)" in (tmp_path / "chart.svg").read_text()


def test_an_interval_pairs_the_runs_of_a_round_and_8_bits_meet_only_8_bits(tmp_path, capsys):
    def rounds(part, *rates):
        return speed(part, sorted(rates)[1]) | {"runs": [{"seconds": 1, "tokens": rate} for rate in rates]}

    exact = [rounds("lasttoken", 100, 200, 400), rounds("openvino", 50, 80, 250)]
    main(["report", save(tmp_path / "run.json", *exact, speed("lasttoken-int8", 300), speed("libllama-q8", 600))])
    report = capsys.readouterr().out
    assert "| over the fastest peer | 2.50 (1.60 to 2.50, 3) OpenVINO GenAI |" in report
    assert "| in int8, over llama.cpp's Q8_0 | 0.50 (" in report


def test_a_file_of_the_first_format_opens(tmp_path, capsys):
    plan = {"model": "m", "data": None, "quick": True, "random_weights": False, "overrides": {}}
    saved = {"format_version": 1, "machine": "a machine", "plan": plan, "records": [speed("lasttoken", 600)]}
    (tmp_path / "old.json").write_text(json.dumps(saved))
    main(["report", str(tmp_path / "old.json")])
    assert "1/4 of the rows" in capsys.readouterr().out


def test_a_later_run_replaces_its_parts_and_is_named(first, tmp_path, capsys):
    main(["report", first, save(tmp_path / "later.json", speed("libllama", 1200))])
    report = capsys.readouterr().out
    assert "0.50 (0.50 to 0.50, 3) llama.cpp's library" in report
    assert "Measured in a later run: libllama." in report
    assert "Not measured" not in report


def test_unlike_runs_and_newer_files_are_refused(first, tmp_path):
    with pytest.raises(SystemExit, match="differ in share"):
        main(["report", first, save(tmp_path / "quick.json", share=0.25)])
    (tmp_path / "newer.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(SystemExit, match="format version 3"):
        main(["report", str(tmp_path / "newer.json")])
