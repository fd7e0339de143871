"""What a job reports of the store that it wrote."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ...store.sample import Sample
from ...store.states import StateStore

_WORTH_TELLING = 0.1  # as a share of the answers
_ONE_CLASS = 0.02


def summary(store: StateStore) -> dict[str, Any]:
    counts, groups, questions = count(store), set(), set()
    for sample in store:
        groups.add(sample.group)
        questions.add(sample.question_key)
    tally = ", ".join(f"{counts[name]:,} {name.replace('_', ' ')}" for name in _STANDINGS if counts[name])
    findings = troubles(counts, store.manifest.settings, _WORTH_TELLING)
    next_step = "Train a verifier on this store with train-verifier."
    if counts["unlabelled"] + counts["cut_off"] == len(store):
        next_step += " With no labels, review then certifies an accuracy."
    return {
        "verdict": f"Stored {len(store):,} samples for {len(questions):,} prompts: {tally}.",
        **({"findings": findings} if findings else {}),
        "next_step": next_step,
        "samples": len(store),
        "questions": len(questions),
        "groups": len(groups),
        **{name: counts[name] for name in ("right", "wrong", "unlabelled", "cut_off", "tokens")},
        **{name: counts[name] for name in ("with_target", "unanswerable") if counts[name]},
        "layers": store.layers,
        "model": store.origin.model,
        "dtype": store.origin.dtype,
    }


_STANDINGS = ("right", "wrong", "with_target", "unlabelled", "cut_off")


def count(samples: Iterable[Sample]) -> Counter[str]:
    counts = Counter[str]()
    for sample in samples:
        counts.update(["samples", sample.standing], tokens=sample.n_tokens, unanswerable=sample.unanswerable)
        counts["too_long"] += bool(sample.hit_cap) and sample.generated is False
        if sample.label_source in ("rule", "model", "judge"):
            counts[f"graded {sample.standing}"] += 1
    return counts


def troubles(counts: Counter[str], settings: Mapping[str, Any], share: float) -> list[str]:
    """Each with its remedy. `share` of the answers must be cut off, or without a label, for that to count."""
    found, total = [], counts["samples"]
    if (cut := counts["cut_off"] - counts["too_long"]) and cut >= share * total:
        cap = settings.get("max_new_tokens")
        found.append(
            f"{cut:,} of {total:,} answers were cut off, and so have no label. Raise max_new_tokens"
            f"{f' from {cap} to {4 * cap}' if cap else ''}, or have them end sooner with prompt_template or stop."
        )
    if (long := counts["too_long"]) and (long >= share * total or share <= _WORTH_TELLING):
        found.append(f"{long:,} of {total:,} rows are longer than max_length, and so have no label. Raise it.")
    right, wrong, undecided = (counts[f"graded {name}"] for name in ("right", "wrong", "unlabelled"))
    untaught = counts["unlabelled"] - undecided if (teacher := settings.get("references_from")) else 0
    if untaught and untaught >= share * total:
        found.append(f"{untaught:,} of {total:,} answers have no label, since {teacher} gave no usable answer.")
    if undecided and undecided >= share * (right + wrong + undecided):
        found.append(
            f"The grading could not tell whether {undecided:,} of {right + wrong + undecided:,} answers are right, "
            "and a promise counts those as wrong. Ask for shorter answers, or choose another grading."
        )
    elif wrong and right < _ONE_CLASS * wrong:
        found.append(
            f"{wrong:,} of {right + wrong:,} graded answers are wrong, and a verifier needs right ones too. See with "
            "preview how the references were read, and try a prompt_template with an example, or a larger model."
        )
    elif right and wrong < _ONE_CLASS * right:
        found.append(
            f"{right:,} of {right + wrong:,} graded answers are right, and a verifier needs wrong ones too. "
            "Add harder questions, and check that the prompt does not give the answer away."
        )
    return found
