"""What training found out about a verifier, and the forms that it is kept and shown in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .answer_mode import Answering
from .best_of_n import BestOfN
from .held_out import FILE, HeldOut, held_out_bytes
from .metrics import plain
from .pages import report_files
from .plots import plots
from .ratings import Rating
from .token_report import TokenFigures


@dataclass(frozen=True)
class Counts:
    """Of one split. A question can have several samples, and a group several questions."""

    groups: int
    questions: int
    samples: int
    right: int | None  # None where no label is real


@dataclass(frozen=True)
class Data:
    samples: int
    cut_off: int
    unlabelled: int
    splits: dict[str, Counts]
    calibration_questions: int
    stores: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class VerifierReport:
    """With no real labels it has no test figures. After a recalibration it has no baselines and no choices."""

    verdict: str = ""
    next_step: str = ""
    findings: list[str] = field(default_factory=list)
    right_means: str
    name: str
    format: str = "lasttoken verifier report"
    version: int = 3
    verifier: dict[str, Any]
    data: Data
    answering: Answering | None
    test: Rating | None
    baselines: dict[str, Rating] = field(default_factory=dict)
    best_of_n: BestOfN | None
    tokens: TokenFigures | None = None
    roc: dict[str, list[float]] = field(default_factory=dict)
    validation: dict[str, Any] | None
    training: dict[str, dict[str, Any]]  # by head
    alerts: list[str]  # of the heads that are served
    held_out: list[HeldOut] = field(repr=False)

    @property
    def coverages(self) -> dict[str, float]:
        """By level, on the test questions. Every place that shows a level's coverage shows this one."""
        levels = self.answering.levels if self.answering else []
        return {f"{each.accuracy:g}": each.answer_mode.coverage.value for each in levels if each.answer_mode}

    def quality(self) -> dict[str, Any]:
        """What the verifier's own file keeps."""
        whole = plain(self)
        scores = {
            name: each
            for name, each in (whole["test"] or {}).items()
            if name.startswith(("auroc", "ece", "unfamiliar"))
        }
        answers = whole["answering"] and _only(whole["answering"], "questions", "n", "confidence", "picks", "levels")
        return (
            _only(whole, "verdict", "next_step", "right_means")
            | scores
            | {"answering": answers, "coverages": self.coverages}
        )

    def summary(self) -> dict[str, Any]:
        """What fits a terminal, under the same keys as in the file."""
        whole = plain(self)
        short = _only(whole, "verdict", "next_step", "findings", "alerts")
        short["verifier"] = _only(self.verifier, "layer", "head", "accuracies")
        if answers := whole["answering"]:
            short["answering"] = {
                "confidence": _each(answers["confidence"], "auroc"),
                "picks": _each(answers["picks"], "accuracy", "samples"),
            }
        if self.test:
            short["test"] = _only(whole["test"], "auroc", "auroc_interval", "ece")
            short["baselines"] = _each(whole["baselines"], "auroc")
        if self.best_of_n:
            short["best_of_n"] = {"n": self.best_of_n.n, "picks": _each(whole["best_of_n"]["picks"], "accuracy")}
        return short

    def files(self, settings: Mapping[str, Any]) -> dict[str, bytes]:
        files = report_files("verifier", self, {"settings": settings}, images=plots(plain(self)))
        return files | ({FILE: held_out_bytes(self.held_out)} if self.held_out else {})


def _only(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _each(table: Mapping[str, Mapping[str, Any]], *names: str) -> dict[str, Any]:
    return {row: _only(values, *names) for row, values in table.items()}
