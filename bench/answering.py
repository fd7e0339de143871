"""Answer mode beside the fixed ways to pick an answer, on a store's test questions: python -m bench.answering STORE...

It trains a verifier with the defaults, and prints its report's figures. These are replayed from the stored answers.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from lasttoken import train_verifier

from .verifier import cell

ACCURACY = 0.8


def tables(report: dict[str, Any]) -> str:
    answering = report["answering"]
    lines = ["| Rule | Right | Answer mode's lead | Samples | AUROC of its confidence |", "| --- " * 5 + "|"]
    for name, pick in answering["picks"].items():
        figures = cell(pick, "accuracy"), cell(pick, "lead", "+.3f"), f"{pick['samples']:.1f}"
        lines.append(f"| {name} | {' | '.join(figures)} | {cell(answering['confidence'].get(name), 'auroc')} |")
    lines += ["", f"| At {ACCURACY} | Answered | Right |", "| --- " * 3 + "|"]
    level = next((each for each in answering["levels"] if each["accuracy"] == ACCURACY), {})
    for name in ("answer_mode", "logprob_policy"):
        lines.append(
            f"| {name} | {cell(level.get(name), 'coverage') or 'refused'} | {cell(level.get(name), 'right')} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+", help="of generated answers with references")
    for store in parser.parse_args().stores:
        with tempfile.TemporaryDirectory() as work:
            train_verifier(store=store, name="bench", data_dir=work)
            report = json.loads((Path(work) / "verifiers/bench/report.json").read_bytes())
        print(f"\n{store}: {report['answering']['questions']} test questions\n\n{tables(report)}", flush=True)


if __name__ == "__main__":
    main()
