"""Review on real questions: `python -m bench.review_store STORE WORK`.

It trains once with the store's labels and once with none. Then the hidden labels stand in for the person.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from bench.review import LEVEL, reviewed
from lasttoken import StateStore, Verifier, train_verifier
from lasttoken.evaluation.held_out import read_held_out
from lasttoken.review.desk import Desk
from lasttoken.store.edits import copy_store
from lasttoken.store.states import GREEDY
from lasttoken.verifier.fit.ranking import auroc

_HIDDEN = {"label": None, "label_source": None, "label_reason": None, "references": None, "columns": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=StateStore, help="Generated and graded, with greedy answers.")
    parser.add_argument("work", type=Path, help="A data directory. What it has already is used again.")
    parser.add_argument("--orders", type=int, default=100, help="Other random orders of the same pool.")
    options = parser.parse_args()
    store, work, bare = options.store, options.work, options.work / "bare"
    for source, folder in ((store, bare), (store.greedy, bare / GREEDY)) if not bare.exists() else ():
        copy_store(source, folder, (each.model_copy(update=_HIDDEN) for each in source), source.manifest.settings)
    for name, path in (("full", store.path), ("bare", bare)):
        if not (work / "verifiers" / name / "report.json").exists():
            train_verifier(store=path, name=name, data_dir=work)

    full = Verifier.load(work / "verifiers/full")
    assert full.guarantee and full.quality
    level = next((each for each in full.quality["answering"]["levels"] if each["accuracy"] == LEVEL), {})
    print("Full labels:", json.dumps({key: level.get(key) for key in ("answer_mode", "logprob_policy")}))
    if full.guarantee.best >= LEVEL:
        answered = full.guarantee.cut(LEVEL).answered
        print(f"  coverage of its calibration questions: {answered / full.guarantee.questions:.3f}")

    truth = {(each.asked.shown, each.answer.strip()): each.label == 1 for each in (*store, *store.greedy)}
    held = read_held_out(work / "verifiers/bare/versions/1")
    confidence = np.array([each.confidence for each in held])
    right = np.array([truth.get((each.question.shown, each.answer.strip()), False) for each in held])
    print(f"No labels: {len(held)} held-out questions, {right.mean():.3f} right, AUROC {auroc(confidence, right):.3f}")

    desk, labels = Desk(work), 0
    while (now := desk.review("bare", LEVEL, limit=1)).state == "labelling":
        desk.label(
            "bare", {each.answer_id: 1 if truth[each.question, each.answer.strip()] else 0 for each in now.items}
        )
        labels += 1
    print(f"The review: {now.state} after {labels} labels, with the coverage {now.coverage}")

    runs = [reviewed(confidence, right, np.random.default_rng(seed)) for seed in range(options.orders)]
    passed = [each.passed for each in runs if each.passed]
    quartiles = np.quantile([each.passed.coverage if each.passed else 0 for each in runs], [0.25, 0.5, 0.75]).round(3)
    accuracies = [right[confidence >= each.threshold].mean() for each in passed]
    print(
        f"{len(runs)} orders: {len(passed)} certified, quartiles of coverage {quartiles}, a median of "
        f"{np.median([each.labelled for each in runs]):g} labels; the pool's accuracy is under the level in "
        f"{sum(each < LEVEL for each in accuracies)}"
    )


if __name__ == "__main__":
    main()
