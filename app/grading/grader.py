"""Whether an answer is right, and whether two answers are the same. Jobs and the server ask the same `Grader`."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from ..core.errors import InvalidInput
from ..core.settings import Settings
from ..core.strict import Strict
from ..data.question import Question
from ..model.reasoning import answer_of
from ..store.sample import Sample
from ..upstream.client import Upstream, upstream
from .auto import ByKind
from .entailment import Entailment, entailment
from .function import ByFunction, GradingFunction, function_name
from .judge import ByJudge
from .labels import Attempt, Earlier, Label, Method, by_rule
from .matching import ByMatching
from .meaning import ByMeaning

Grading = Literal["auto", "meaning", "judge", "contains", "exact", "number"]
DEFAULT_GRADING: Grading = "auto"

_METHODS: dict[Grading, Callable[["Grader"], Method]] = {
    "auto": lambda grader: ByKind(grader.model()),
    "meaning": lambda grader: ByMeaning(grader.model()),
    "judge": lambda grader: ByJudge(grader.upstream, ByKind(grader.model()), grader.receipts),
    "contains": lambda _: ByMatching("contains"),
    "exact": lambda _: ByMatching("exact"),
    "number": lambda _: ByMatching("number"),
}


class Grader:
    """It is cheap to make, and safe to share between threads. Models load when they are first needed."""

    def __init__(
        self,
        grading: Grading | GradingFunction = DEFAULT_GRADING,
        settings: Settings | None = None,
        *,
        judge: str | None = None,
        entailment_model: str | None = None,
        receipts: Path | None = None,
    ) -> None:
        self.grading, self.settings, self.judge = grading, settings, judge
        self.receipts: Path | None = receipts
        self.entailment_model = entailment_model  # a verifier's own, with which its votes were calibrated
        self._method = ByFunction(grading) if callable(grading) else _METHODS[grading](self)

    def model(self) -> Entailment:
        settings = self.settings or _environment()
        self.entailment_model = self.entailment_model or settings.entailment_model
        return entailment(self.entailment_model, settings.device)

    def upstream(self) -> Upstream:
        if not self.judge:
            raise InvalidInput("the grading judge needs the name of an upstream", "judge")
        return upstream(self.judge, self.settings or Settings(), "judge")

    def label(self, batch: Sequence[Attempt | None]) -> list[Label | None]:
        """None where there is nothing to grade: no finished answer, or no references."""
        labels: list[Label | None] = [None] * len(batch)
        open_ones: dict[int, Attempt] = {}
        for at, attempt in enumerate(batch):
            if attempt is None:
                continue
            if attempt.references is not None and not attempt.references:
                labels[at] = by_rule(False, "the question has no answer")
            elif self.can_label(attempt):
                open_ones[at] = attempt
        for at, label in zip(open_ones, self._method.label(list(open_ones.values())), strict=True):
            labels[at] = label
        return labels

    def can_label(self, attempt: Attempt) -> bool:
        return attempt.references is not None or not self._method.needs_references

    def grade(self, samples: Sequence[Sample]) -> None:
        """Gives each sample its vote, and a label if it can have one. One that a person set stays."""
        attempts = [None if sample.corrected else attempt_of(sample) for sample in samples]
        for sample, label in zip(samples, self.label(attempts), strict=True):
            sample.vote = self.key(sample.answer, sample.asked)
            if label:
                sample.label, sample.label_source, sample.label_reason = label.value, label.source, label.reason

    def key(self, answer: str, question: Question, earlier: Earlier = ()) -> str:
        """Answers with one key are one vote. Only with `earlier` answers may it run a model."""
        answer = answer_of(answer)
        return self._method.key(answer, question, earlier) or answer

    def understood(self, references: Sequence[str], question: Question) -> tuple[str, ...]:
        """How references are read, with no model. Those that no answer could match are left out, unless all are."""
        if question.choices:
            return tuple(references)
        forms, faults = [], []
        for reference in references:
            try:
                forms.append(self._method.read(reference))
            except InvalidInput as error:
                faults.append(error)
        if faults and not forms:
            raise faults[0]
        return tuple(forms)

    def record(self) -> dict[str, Any]:
        """For a store's settings: whose "right" its labels are, and how its answers vote."""
        function = function_name(self.grading) if callable(self.grading) else None
        own = {"grading": "contains" if function else self.grading, "grading_function": function}
        return own | {"judge": self.judge, "entailment_model": self.entailment_model}


@cache
def _environment() -> Settings:
    return Settings()


def attempt_of(sample: Sample) -> Attempt | None:
    if sample.hit_cap:
        return None
    return Attempt(sample.answer, sample.references, sample.asked, sample.flat)


class TakesGradingFunction(Strict):
    """A job's options beside its field `grading`, which from Python may be a function. No request can carry one."""

    judge: str | None = Field(None, description="For the grading judge: the name of an upstream.")
    _function: GradingFunction | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _set_the_function_aside(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not (isinstance(values, dict) and callable(values.get("grading"))):
            return validate(values)
        settings = validate(values | {"grading": "contains"})  # by which equal answers are still told
        settings._function = values["grading"]
        return settings

    @property
    def grading_function(self) -> GradingFunction | None:
        return self._function

    @property
    def grading_function_name(self) -> str | None:
        return function_name(self._function) if self._function else None

    def grader(self, settings: Settings | None = None, receipts: Path | None = None) -> Grader:
        grading = self._function or getattr(self, "grading", None) or DEFAULT_GRADING
        if self.judge and grading != "judge":
            raise InvalidInput("is for the grading judge: set that too", "judge")
        grader = Grader(grading, settings, judge=self.judge, receipts=receipts)
        if grading == "judge" and settings:
            grader.upstream()  # before anything is spent
        return grader
