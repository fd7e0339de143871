"""A probe for classes or numbers on the test split, beside always giving one value."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..answer.arrays import Array
from ..verifier.fit.targets import Targets, row_losses
from ..verifier.probes import Readout
from ..verifier.verifier import Verifier
from .metrics import Bootstrap, Figure, plain, share_of
from .pages import report_files


@dataclass(frozen=True)
class Fit:
    accuracy: Figure | None = None
    log_loss: Figure | None = None
    rmse: Figure | None = None
    lead: Figure | None = None


@dataclass(frozen=True, kw_only=True)
class ProbeReport:
    verdict: str
    next_step: str
    name: str
    format: str = "lasttoken probe report"
    version: int = 1
    verifier: dict[str, Any]
    test: Fit
    baselines: dict[str, Fit]
    validation: dict[str, list[dict[str, float]]]
    data: dict[str, int]

    def quality(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **plain(self.test)}

    def summary(self) -> dict[str, Any]:
        return {key: plain(getattr(self, key)) for key in ("verdict", "next_step", "verifier", "test", "baselines")}

    def files(self, settings: Mapping[str, Any]) -> dict[str, bytes]:
        return report_files("probe", self, {"settings": settings})


def evaluate_probe(name: str, data: Targets, verifier: Verifier, losses: Mapping[int, float], seed: int) -> ProbeReport:
    head, targets, known = verifier.head, data.values[data.test], data.values[data.train]
    assert isinstance(head, Readout)
    states, bootstrap = data.states(verifier.layer)[data.test], Bootstrap([data.clusters[at] for at in data.test], seed)

    def mean(values: Array) -> Array:
        return bootstrap.measure(share_of(values))

    loss = mean(row_losses(head, states, targets))
    if head.classes:
        measure, rival = "accuracy", "the commonest class"
        own = bootstrap.share(np.array(head.classes, object)[head.outputs(states).argmax(1)] == targets)
        usual = bootstrap.share(targets == Counter(known).most_common(1)[0][0])
        test, constant, lead = Fit(own, Figure.of(loss)), Fit(usual), own - usual
    else:
        measure, rival = "rmse", "the mean"
        own, usual = (
            Figure.of(np.sqrt(each)) for each in (loss, mean(np.square(targets.astype(float) - known.mean())))
        )
        test, constant, lead = Fit(rmse=own), Fit(rmse=usual), usual - own
    standing, step = "beats", f'Add "verifier": "{name}" to a request for its outputs.'
    if lead.low <= 0:
        standing, step = "is not clearly better than", "Collect more rows, with middle layers too, and train again."
    return ProbeReport(
        verdict=f"The probe {standing} always giving {rival}: {measure} {own.value:.3g} against {usual.value:.3g}.",
        next_step=step,
        name=name,
        verifier={"layer": verifier.layer, "classes": head.classes},
        test=test,
        baselines={"constant": replace(constant, lead=lead)},
        validation={"layers": [{"layer": layer, "loss": each} for layer, each in losses.items()]},
        data={"train": len(known), "validation": len(data.validation), "test": len(targets)},
    )
