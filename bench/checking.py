"""Check mode beside length, logprobs and sentence-by-sentence entailment.

    lasttoken collect --input-file ragtruth_qa.jsonl --mode check --model MODEL --output rag
    python -m bench.checking ragtruth rag [--made STORE] [--entailment 40]
    lasttoken collect --input-file judged_evouna.jsonl --mode check --model MODEL --output evouna
    python -m bench.checking evouna evouna

On RAGTruth, weights and thresholds come from the train split, unless a line says otherwise.
Intervals are 95%, from resamples of questions.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from lasttoken.answer.calibration import calibrate
from lasttoken.answer.replay import Outcomes
from lasttoken.checking.features import sentence_ends
from lasttoken.checking.fitting import fit_checker
from lasttoken.checking.head import Checked, Checker
from lasttoken.checking.reading import readings_of
from lasttoken.grading.grader import Grader
from lasttoken.store.sample import Sample
from lasttoken.store.states import StateStore

LEVEL, SPLITS = 0.9, 100


def interval(figure: Callable[[np.ndarray], float], samples: Sequence[Sample]) -> str:
    groups = np.unique([each.group for each in samples], return_inverse=True)[1]
    rows, random = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)], np.random.default_rng(0)
    draws = [
        figure(np.concatenate([rows[at] for at in random.integers(len(rows), size=len(rows))])) for _ in range(500)
    ]
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return f"{figure(np.arange(len(samples))):.3f} ({low:.3f} to {high:.3f})"


def labels(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([each.label for each in samples], bool)


def auroc(scores: np.ndarray, samples: Sequence[Sample]) -> str:
    right = labels(samples)
    return interval(lambda rows: roc_auc_score(right[rows], scores[rows]) if not right[rows].all() else np.nan, samples)


def f1(counts: np.ndarray) -> float:
    """From rows of: both, ours, theirs."""
    both, ours, theirs = counts.sum(0)
    return float(2 * both / max(1, ours + theirs))


def flags(flagged: np.ndarray, samples: Sequence[Sample]) -> np.ndarray:
    return np.column_stack([flagged & ~labels(samples), flagged, ~labels(samples)])


def characters(spans: Sequence[Sequence[dict]], samples: Sequence[Sample]) -> np.ndarray:
    rows = []
    for own, sample in zip(spans, samples, strict=True):
        ours = {at for span in own for at in range(span["start"], span["end"])}
        theirs = {at for span in sample.spans or () for at in range(span.start, span.end)}
        rows.append([len(ours & theirs), len(ours), len(theirs)])
    return np.array(rows)


def best_cut(scores: np.ndarray, samples: Sequence[Sample]) -> float:
    return float(max(scores, key=lambda cut: f1(flags(scores <= cut, samples))))


def report(name: str, scores: np.ndarray, cut: float, test: Sequence[Sample], spans: Sequence | None = None) -> None:
    answers = flags(scores <= cut, test)
    line = f"  {name}: AUROC {auroc(scores, test)}, answer F1 {interval(lambda rows: f1(answers[rows]), test)}"
    if spans is not None:
        marked = characters(spans, test)
        line += f", span F1 {interval(lambda rows: f1(marked[rows]), test)}"
    print(line, flush=True)


def certify(name: str, known: np.ndarray, train: Sequence[Sample], scores: np.ndarray, test: Sequence[Sample]) -> None:
    """Some of the test questions calibrate, as training would have them do, and the others test."""
    groups, right = np.array([each.group for each in test], object), labels(test)

    def outcomes(confidence: np.ndarray, samples: Sequence[Sample], rows: np.ndarray | slice) -> Outcomes:
        ones, names = np.ones(len(samples))[rows], np.array([each.group for each in samples], object)
        return Outcomes(labels(samples)[rows].astype(float), confidence[rows], ones, ones, names[rows])

    for share in (0.5, 0.8):
        accepted, accuracies, bests = [], [], []
        for seed in range(SPLITS):
            names = np.random.default_rng(seed).permutation(np.unique(groups))
            part = np.isin(groups, names[: round(share * len(names))])
            guarantee = calibrate(outcomes(known, train, slice(None)), outcomes(scores, test, part), share)
            bests.append(guarantee.best)
            if guarantee.best >= LEVEL:
                given = scores[~part] >= guarantee.threshold(LEVEL)
                accepted.append(given.mean())
                accuracies.append(right[~part][given].mean())
        line = f"  {name}, {share:.0%} calibrate: {LEVEL} offered in {len(accepted)} of {SPLITS} splits"
        if accepted:
            line += f", accepting {spread(accepted)} of the rest, of which {spread(accuracies)} are right"
        print(f"{line}; best level {spread(bests)}", flush=True)


def spread(values: Sequence[float]) -> str:
    low, middle, high = np.quantile(values, [0.025, 0.5, 0.975])
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def fitted(store: StateStore, rows: Sequence[int]) -> tuple[Checker, np.ndarray]:
    samples = [store.samples[row] for row in rows]
    parts = ([getattr(each, name) for each in samples] for name in ("label", "spans", "group"))
    checker, out_of_fold = fit_checker(list(readings_of(store, rows)), *parts)
    return checker, scores_of(out_of_fold)


def scores_of(checked: Sequence[Checked]) -> np.ndarray:
    return np.array([each.score for each in checked])


def baselines(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """As chances, so that they can be calibrated."""
    lengths, means = (np.array([getattr(each, name) for each in samples]) for name in ("n_tokens", "mean_logprob"))
    return {"length": 1 / (1 + lengths), "total logprob": 1 / (1 - lengths * means), "mean logprob": np.exp(means)}


def by_entailment(samples: Sequence[Sample]) -> list[list[dict]]:
    """Each sentence, with the chance that it follows from the passages."""
    model, found = Grader().model(), []
    for sample in samples:
        ends, passages = sentence_ends(sample.text), "\n".join(sample.asked.fields.values())
        parts = [(a, b) for a, b in zip([0, *ends], ends, strict=False) if len(sample.text[a:b].split()) > 3]
        chances = model.chances([(passages, sample.text[a:b].strip()) for a, b in parts])
        found.append([{"start": a, "end": b, "score": each} for (a, b), each in zip(parts, chances, strict=True)])
    return found


def entailment(test: Sequence[Sample], checked: Sequence[Checked], cut: float, count: int) -> None:
    """On as many right as wrong answers, for it is slow. Its own thresholds are the best in hindsight."""
    order = np.random.default_rng(0).permutation(len(test))
    rows = [row for label in (0, 1) for row in [each for each in order if test[each].label == label][: count // 2]]
    samples, started = [test[row] for row in rows], time.process_time()
    sentences = by_entailment(samples)
    print(f"{len(rows)} test answers; entailment took {(time.process_time() - started) / len(rows):.1f} core-s each")
    scores = np.array([min((each["score"] for each in own), default=1) for own in sentences])
    marked = ([[each for each in own if each["score"] < below] for own in sentences] for below in np.arange(1, 20) / 20)
    spans = max(marked, key=lambda each: f1(characters(each, samples)))
    report("entailment", scores, best_cut(scores, samples), samples, spans)
    report("ours", scores_of(checked)[rows], cut, samples, [checked[row].spans for row in rows])


def ragtruth(store: StateStore, made: Path | None, entailed: int) -> None:
    splits = np.array([(each.columns or {})["split"] for each in store.samples])
    train_rows, test_rows = (np.flatnonzero(splits == name).tolist() for name in ("train", "test"))
    train, test = ([store.samples[row] for row in rows] for rows in (train_rows, test_rows))
    started = time.process_time()
    checker, known = fitted(store, train_rows)
    fitting, started = time.process_time() - started, time.process_time()
    checked = list(map(checker.read, readings_of(store, test_rows)))
    print(
        f"Fitting took {fitting:.0f} core-s, and the head {(time.process_time() - started) / len(test):.4f} an answer"
    )
    if entailed:
        return entailment(test, checked, best_cut(known, train), entailed)
    print(f"{len(train)} answers train, and {len(test)} test, of which {labels(test).mean():.3f} are right")
    report("ours", scores_of(checked), best_cut(known, train), test, [each.spans for each in checked])
    # The train split has twice the test's share of wrong answers, so its threshold flags too many.
    scores, half = scores_of(checked), np.unique([each.group for each in test], return_inverse=True)[1] % 2 == 0
    cuts = [best_cut(scores[part], [test[row] for row in np.flatnonzero(part)]) for part in (half, ~half)]
    crossed = flags(scores <= np.where(half, cuts[1], cuts[0]), test)
    print(f"    with each half's threshold from the other half, F1 {interval(lambda rows: f1(crossed[rows]), test)}")
    rivals = {name: (scores, baselines(test)[name]) for name, scores in baselines(train).items()}
    for name, (earlier, scores) in rivals.items():
        cut = best_cut(earlier, train)
        whole = [
            [{"start": 0, "end": len(each.text)}] * bool(score <= cut) for each, score in zip(test, scores, strict=True)
        ]
        report(name, scores, cut, test, whole)
    certify("ours", known, train, scores_of(checked), test)
    certify("total logprob", rivals["total logprob"][0], train, rivals["total logprob"][1], test)
    if made:
        examples = StateStore(made)
        checker, known = fitted(examples, range(len(examples)))
        checked = list(map(checker.read, readings_of(store, test_rows)))
        cut = best_cut(known, examples.samples)
        report(f"{len(examples)} made examples alone", scores_of(checked), cut, test, [each.spans for each in checked])


def evouna(store: StateStore) -> None:
    """Half of the questions train, with every model's answers."""
    groups = np.array([each.group for each in store.samples])
    trains = np.isin(groups, np.random.default_rng(0).permutation(np.unique(groups))[::2])
    checker, _ = fitted(store, np.flatnonzero(trains).tolist())
    models = np.array([(each.columns or {})["model"] for each in store.samples])
    for model in np.unique(models):
        rows = np.flatnonzero(~trains & (models == model)).tolist()
        test = [store.samples[row] for row in rows]
        rankers = {"ours": scores_of(list(map(checker.read, readings_of(store, rows))))} | baselines(test)
        print(f"{model}: {len(test)} answers, {labels(test).mean():.3f} right")
        for name, scores in rankers.items():
            surer = labels(test)[np.argsort(-scores)[: len(test) // 2]].mean()
            print(f"  {name}: AUROC {auroc(scores, test)}; its surer half is {surer:.3f} right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["ragtruth", "evouna"])
    parser.add_argument("store", type=StateStore)
    parser.add_argument("--made", type=Path, help="A store of examples made from the train split's passages.")
    parser.add_argument("--entailment", type=int, default=0, help="Only compare with entailment, on so many answers.")
    given = parser.parse_args()
    ragtruth(given.store, given.made, given.entailment) if given.data == "ragtruth" else evouna(given.store)


if __name__ == "__main__":
    main()
