"""Goes once evaluation has the probe's report."""

from collections import Counter
from typing import Any

import numpy as np

from ...evaluation.metrics import Array, Bootstrap, with_interval
from ...verifier.fit.targets import Targets, _losses

FORMAT, VERSION = "lasttoken probe report", 1


def probe_report(data: Targets, fit: Any, states: Array, seed: int) -> dict[str, Any]:
    head, targets, known = fit.head, data.values[data.test], data.values[data.train]
    clusters = np.unique(np.array(data.clusters, object)[data.test], return_inverse=True)[1]
    bootstrap = Bootstrap(clusters, seed)

    def mean(values: Array) -> Array:
        return bootstrap.measure(lambda weights: float(np.average(values, weights=weights)))

    if head.classes:
        name, rival = "accuracy", "the commonest class"
        own = mean(np.array(head.classes, object)[head.outputs(states).argmax(1)] == targets)
        plain = mean(targets == Counter(known).most_common(1)[0][0])
        lead, more = own - plain, with_interval("log_loss", mean(_losses(head, states, targets)))
    else:
        name, rival = "rmse", "the mean"
        own = np.sqrt(mean(_losses(head, states, targets)))
        plain = np.sqrt(mean(np.square(targets.astype(float) - known.mean())))
        lead, more = plain - own, {}
    baseline = with_interval(name, plain) | with_interval("lead", lead)
    standing = "beats" if baseline["lead_interval"][0] > 0 else "is not clearly better than"
    return {
        "format": FORMAT,
        "version": VERSION,
        "verdict": f"The probe {standing} always giving {rival}: {name} {own[0]:.3g} against {plain[0]:.3g}.",
        "verifier": {"layer": fit.layer, "classes": head.classes},
        "test": with_interval(name, own) | more,
        "baselines": {"constant": baseline},
        "data": {"train": len(known), "validation": len(data.validation), "test": len(targets)},
    }
