"""Seeded subsets of the verifier's datasets, with the states of all their tokens: python -m bench.subsets DATA WORK

A larger subset begins with the smaller one, so a second run with more groups adds to the store.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from lasttoken.core.settings import DEFAULT_MODEL
from lasttoken.pipelines.kinds import collect

from .verifier import DATASETS, LAYERS

# name: (its file, the default number of groups, collect's settings)
SUBSETS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "gsm8k_solutions": ("gsm8k_solutions", 1119, DATASETS["gsm8k_solutions"]),
    "facts_chat": ("facts", 320, {"n": 8, "grading": "contains", "max_new_tokens": 128}),
    "facts": ("facts", 2400, DATASETS["facts"]),
    "truthfulqa": ("truthfulqa", 400, {}),
    "blimp_pairs": ("blimp_pairs", 900, {}),
    "lindsea_id_pairs": ("lindsea_id_pairs", 380, {}),
}


def shuffled_groups(source: Path) -> list[list[str]]:
    by_group = defaultdict(list)
    for line in source.read_text(encoding="utf-8").splitlines(keepends=True):
        row = json.loads(line)
        by_group[row.get("group", row["id"])].append(line)
    return random.Random(0).sample(list(by_group.values()), len(by_group))


def write_subset(source: Path, target: Path, groups: int) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("".join(line for group in shuffled_groups(source)[:groups] for line in group), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=SUBSETS, default=list(SUBSETS))
    parser.add_argument("--groups", type=int, help="in place of each subset's default")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    for name in options.only:
        file, groups, settings = SUBSETS[name]
        subset = options.work / "subsets" / f"{name}.jsonl"
        write_subset(options.data / f"{file}.jsonl", subset, options.groups or groups)
        states = {"layers": LAYERS, "position": "all", "store_dtype": "float16", "concurrency": 2}
        store = options.work / "stores" / name
        result = collect(input_file=subset, output=store, model=options.model, resume=True, **states, **settings)
        print(name, result.report, flush=True)


if __name__ == "__main__":
    main()
