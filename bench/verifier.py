"""Verifiers on five public datasets: python -m bench.verifier DATA WORK

A stopped run goes on where it was: stores and verifiers stay in WORK.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from lasttoken.core.files import MANIFEST
from lasttoken.core.settings import DEFAULT_MODEL
from lasttoken.pipelines.kinds import collect, train_verifier
from lasttoken.store.states import Manifest

LAYERS = [6, 9, 12, 15, 18, 21, 24, 27]
# The model rambles in chat, whatever it is told. After these examples it answers in a word or two.
FEW_SHOT = (
    "Q: What is the chemical symbol of gold?\nA: Au\n"
    "Q: Who wrote Hamlet?\nA: William Shakespeare\n"
    "Q: On which river does London lie?\nA: Thames\n"
    "Q: {question}\nA:"
)
DATASETS: dict[str, dict[str, Any]] = {
    "facts": {
        "n": 8,
        "grading": "contains",
        "prompt_template": FEW_SHOT,
        "chat": False,
        "stop": "\n",
        "max_new_tokens": 16,
    },
    "gsm8k_solutions": {"grading": "number"},
    "truthfulqa": {},
    "blimp_pairs": {},
    "lindsea_id_pairs": {},
}


def cell(figures: dict[str, Any] | None, name: str, style: str = ".3f") -> str:
    if not figures or name not in figures:
        return ""
    low, high = figures[f"{name}_interval"]
    return f"{figures[name]:{style}} ({low:{style}}, {high:{style}})"


def column(report: dict[str, Any]) -> dict[str, str]:
    test, baselines, picks = report["test"], report["baselines"], report["best_of_n"]["picks"]
    return {
        "Test groups": str(report["data"]["splits"]["test"]["groups"]),
        "Cut off": f"{report['data']['cut_off']} of {report['data']['samples']}",
        "Layer, head": "{layer}, `{head}`".format(**report["verifier"]),
        "**AUROC**": cell(test, "auroc"),
        **{f"`{name}`": cell(figures, "auroc") for name, figures in baselines.items()},
        "Lead on `logistic_regression`": cell(baselines["logistic_regression"], "lead", "+.3f"),
        "**AUROC within groups**": cell(test, "auroc_within_groups"),
        "`mean_logprob` within groups": cell(baselines["mean_logprob"], "auroc_within_groups"),
        "**ECE**": cell(test, "ece"),
        "**Best of n**": cell(picks["verifier"], "accuracy"),
        **{f"Pick by `{name}`": cell(figures, "accuracy") for name, figures in picks.items() if name != "verifier"},
        **{f"Lead on `{name}`": cell(picks[name], "lead", "+.3f") for name in ("random", "majority_vote")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(f'{name}.jsonl' for name in DATASETS)}")
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--collect-only", action="store_true", help="leave the test splits unseen")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()

    reports = {}
    for name in options.only:
        store, report = options.work / "stores" / name, options.work / "verifiers" / name / "report.json"
        if not ((store / MANIFEST).exists() and Manifest.read(store).complete):
            settings = {"input_file": options.data / f"{name}.jsonl", "layers": LAYERS, **DATASETS[name]}
            print(name, collect(output=store, model=options.model, resume=True, **settings).report, flush=True)
        if not options.collect_only:
            if not report.exists():
                train_verifier(store=store, name=name, data_dir=options.work, resume=True)
            reports[name] = json.loads(report.read_bytes())

    if columns := [column(report) for report in reports.values()]:
        print(f"| | {' | '.join(reports)} |\n" + "| --- " * (len(columns) + 1) + "|")
        for row in max(columns, key=len):
            print(f"| {row} | {' | '.join(each.get(row, '') for each in columns)} |")
    for name, each in reports.items():
        print(*(f"{name}: {line}" for line in each["findings"] + each["alerts"]), sep="\n")


if __name__ == "__main__":
    main()
