"""How often a grading agrees with people, and whether it tells MATH's references apart.

    python -m bench.grading DATA_FOLDER [--part tuning]

The folder holds judged_nq301.jsonl, judged_evouna.jsonl, judged_efficientqa.jsonl and math500.jsonl. A hash of each
question's words puts it in one half, the same in every file. The rules and thresholds were chosen on `tuning`.
"""

import argparse
import hashlib
import json
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from lasttoken.data.choices import AnswerKeys
from lasttoken.grading.grader import Grader
from lasttoken.grading.rows import attempt_in, grade

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def part_of(row: Row) -> str:
    words = " ".join(re.findall(r"\w+", row["question"].casefold()))
    return "held_out" if hashlib.sha256(words.encode()).digest()[0] % 2 else "tuning"


def share(hits: np.ndarray, counted: np.ndarray, groups: np.ndarray) -> str:
    """With a 95% interval, from resamples of whole questions."""
    tops, bottoms = np.bincount(groups, hits & counted), np.bincount(groups, counted)
    draws = np.random.default_rng(0).integers(len(tops), size=(2000, len(tops)))
    low, high = np.quantile(tops[draws].sum(1) / bottoms[draws].sum(1), [0.025, 0.975])
    return f"{tops.sum() / bottoms.sum():.3f} ({low:.3f} to {high:.3f})"


def compare(name: str, labels: list[Any], rows: list[Row]) -> None:
    """An undecided label never agrees."""
    ours, truth = np.array([-1 if each is None else each for each in labels]), np.array([r["correct"] for r in rows])
    groups = np.unique([row["group"] for row in rows], return_inverse=True)[1]
    agrees = ours == truth
    print(
        f"  {name}: agreement {share(agrees, truth >= 0, groups)}, rights that are right "
        f"{share(agrees, ours == 1, groups)}, right answers found {share(agrees, truth == 1, groups)}, "
        f"undecided {(ours < 0).sum()}"
    )


def judged(rows: list[Row]) -> None:
    for grading in ("contains", "auto"):
        grader, started = Grader(grading), time.process_time()
        labels = grader.label([attempt_in(row, AnswerKeys("auto"), grader) for row in rows])
        compare(grading, [label and label.value for label in labels], rows)
        sources = Counter(label.source for label in labels if label)
        print(f"    {dict(sources)}, {time.process_time() - started:.1f} core-seconds", flush=True)
    if "gpt4_correct" in rows[0]:
        compare("GPT-4, as published", [row["gpt4_correct"] for row in rows], rows)


def maths(rows: list[Row]) -> None:
    references = [row["references"][0] for row in rows]
    others = [next(each for each in references[at:] + references if each != own) for at, own in enumerate(references)]
    for name, answers, wanted in [("equals itself", references, 1), ("differs from the next row's", others, 0)]:
        cases = [row | {"answer": f"So it is $\\boxed{{{each}}}$."} for row, each in zip(rows, answers, strict=True)]
        misses = [(c["references"], c["answer"]) for c, got in zip(cases, grade(cases), strict=True) if got != wanted]
        print(f"  {name}: {len(rows) - len(misses)} of {len(rows)}", *misses, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=["held_out", "tuning"], default="held_out")
    parser.add_argument("--sets", nargs="*", default=["nq301", "evouna", "efficientqa"])
    arguments = parser.parse_args()
    print("math500")
    maths(read(arguments.data / "math500.jsonl"))
    for name in arguments.sets:
        rows = [row for row in read(arguments.data / f"judged_{name}.jsonl") if part_of(row) == arguments.part]
        print(f"{name}: {len(rows):,} answers to {len({row['group'] for row in rows})} questions")
        judged(rows)


if __name__ == "__main__":
    main()
