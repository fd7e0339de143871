"""What a job reports of the store that it wrote."""

from collections import Counter
from typing import Any

from ...store.states import StateStore


def summary(store: StateStore) -> dict[str, Any]:
    counts, groups = Counter[str](), set()
    for sample in store:
        counts[sample.standing] += 1
        counts["tokens"] += sample.n_tokens
        groups.add(sample.group)
    return {
        "samples": len(store),
        "groups": len(groups),
        **{name: counts[name] for name in ("right", "wrong", "unlabelled", "cut_off", "tokens")},
        **({"with_target": counts["with_target"]} if counts["with_target"] else {}),
        "layers": store.layers,
        "model": store.origin.model,
        "dtype": store.origin.dtype,
    }
