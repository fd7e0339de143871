"""The report of `evaluate-verifier`, and what it comes to in sentences."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .comparison import Breakdown, Pair
from .metrics import Figure, plain
from .ratings import Rating
from .transfer import Transfer
from .verdict import shortfall


@dataclass(frozen=True)
class Fallback:
    name: str
    accuracy: Figure  # of sending every question to it


@dataclass(frozen=True, kw_only=True)
class StoreReport:
    verdict: str = ""
    next_step: str = ""
    findings: list[str] = field(default_factory=list)
    right_means: str
    format: str = "lasttoken verifier evaluation"
    version: int = 2
    store: str
    samples: int
    seen: int  # samples that are left out of the figures, since their questions trained a verifier
    right: int
    wrong: int
    unlabelled: int
    cut_off: int
    verifiers: dict[str, Rating]
    baselines: dict[str, Rating]
    pairs: list[Pair]
    transfer: dict[str, Transfer]
    fallback: Fallback | None
    by: dict[str, list[Breakdown]]
    worst: dict[str, dict[str, list[dict[str, Any]]]]
    warnings: list[str]

    def concluded(self) -> "StoreReport":
        verdict = " ".join(filter(None, self._verdict()))
        return replace(self, verdict=verdict, next_step=self._next_step(), findings=list(self._findings()))

    def summary(self) -> dict[str, Any]:
        return {key: each for key, each in plain(self).items() if key not in ("format", "version", "worst", "warnings")}

    def _verdict(self) -> Iterator[str]:
        aurocs = {name: each.auroc for name, each in (self.verifiers | self.baselines).items() if each.auroc}
        if not aurocs:
            rest = f" beside the {self.seen} whose questions trained a verifier" if self.seen else ""
            yield (
                f"Each row is scored, but a comparison needs right and wrong answers, and the store has {self.right} "
                f"and {self.wrong}{rest}."
            )
            return
        for name, found in self.transfer.items():
            if found.auroc_in_training is not None:
                said = {True: "carries over", False: "does not carry over", None: "may or may not carry over"}
                yield (
                    f"{name} {said[found.carries_over]}: its AUROC is {aurocs[name].value:.3f} here, and was "
                    f"{found.auroc_in_training:.3f} on its own test questions."
                )
            for state, wording in (("broken", "broken here"), ("holds", "kept here"), ("unknown", "not settled here")):
                if levels := [f"{each.accuracy:g}" for each in found.levels if each.served.state == state]:
                    yield f"{name}'s promise is {wording} at {', '.join(levels)}."
        best = max(aurocs, key=lambda name: aurocs[name].value)
        figure = f"{aurocs[best].value:.3f} ({aurocs[best].low:.3f} to {aurocs[best].high:.3f})"
        yield f"{best} has the highest AUROC, {figure}." if self.pairs else f"{best} has an AUROC of {figure}."
        if aurocs[best].low <= 0.5:
            yield "That is not clearly better than chance."
        for is_clear, wording in [(True, "It is clearly ahead of"), (False, "These rows cannot tell it from")]:
            if names := [each.second for each in self.pairs if each.first == best and (each.lead.low > 0) == is_clear]:
                yield f"{wording} {', '.join(names)}."

    def _next_step(self) -> str:
        if not (self.right and self.wrong):
            return "Collect other questions." if self.seen == self.samples else "relabel adds labels."
        failing = [
            name
            for name, each in self.transfer.items()
            if each.carries_over is False or any(level.served.state == "broken" for level in each.levels)
        ]
        if failing:
            return f"Do not rely on {', '.join(failing)} for such questions: train again, with this store too."
        if untested := [name for name, each in self.transfer.items() if each.untested]:
            return (
                f"To try the levels of {', '.join(untested)}, collect new questions with the recipe and layers of each."
            )
        settled = (
            each.carries_over is not None
            and (not each.levels or any(one.served.state == "holds" for one in each.levels))
            for each in self.transfer.values()
        )
        return (
            "Nothing here speaks against serving such questions."
            if all(settled)
            else "More labelled questions would settle it."
        )

    def _findings(self) -> Iterator[str]:
        if self.seen:
            yield (
                f"{self.seen} of {self.samples} samples are left out: their questions trained a verifier. The rest may "
                "hold its calibration questions, so new questions are the better test of a level."
            )
        for name, found in self.transfer.items():
            if found.untested:
                yield f"The levels of {name} were not tried, since {found.untested}."
            for each in found.levels:
                if (right := each.served.right) and (short := shortfall(each.accuracy, each.served)):
                    yield f"At accuracy {each.accuracy:g}, {right.value:.1%} of {name}'s answers were right{short}."
