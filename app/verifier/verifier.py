"""A trained verifier: a scorer, the recipe that its answers are asked by, and the policy that decides on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from safetensors import SafetensorError

from ..answer.candidate import Candidate
from ..answer.guarantee import Guarantee
from ..answer.policy import Policy
from ..answer.pruning import Pruning
from ..checking.head import Marked
from ..checking.reading import Reading
from ..core.errors import InvalidInput, one_line
from ..core.files import atomic_write
from ..data.question import Question
from ..grading.declining import declines
from ..grading.grader import Grader
from .file import FORMAT, checksum, pack, unpack
from .recipe import Recipe, Subject
from .scorer import Scorer
from .seen import Seen

WEIGHTS = "verifier.safetensors"
DecidingMode = Literal["answer", "check"]
_MODELS: dict[str, type[BaseModel]] = {"recipe": Recipe, "policy": Policy, "guarantee": Guarantee, "pruning": Pruning}
_DESCRIBED = ("version", "model", "fingerprint", "dtype", "layer", "position", "final_norm", "trained_on", "quality")
_DECIDING = ("head", "familiarity", "across", "promise", "running", "checker", "dtype", "policy", "guarantee")


@dataclass(frozen=True, eq=False)
class Verifier(Scorer):
    """A file of format version 1 has none of the optional parts."""

    recipe: Recipe | None = None
    trained_on: Subject | None = None
    policy: Policy | None = None  # only with a recipe, and where it was trained on answers to questions
    guarantee: Guarantee | None = None
    quality: dict[str, Any] | None = None  # as measured on the test split
    seen: Seen | None = None
    version: int = 1  # among those of its name

    @property
    def mode(self) -> DecidingMode | None:
        """The one that its policy was fitted and calibrated for."""
        if not (self.recipe and self.policy):
            return None
        return "check" if self.trained_on == "supplied answers" else "answer"

    def policy_for(self, mode: DecidingMode) -> Policy:
        if not (self.recipe and self.policy):
            cause = "was not trained on answers to questions" if self.recipe else "has no recipe"
            remedy = "" if self.recipe else "; train it again from a store that collect made"
            raise InvalidInput(f"The verifier {cause}, so it has no {mode} mode{remedy}", "parameters.verifier")
        if mode == "answer" and self.checker and not self.running:
            raise InvalidInput("The verifier was trained to check answers: use mode check", "parameters.verifier")
        if mode == "answer":
            return self.policy if self.mode == "answer" else Policy(n=self.recipe.n)
        if self.mode != "check":
            raise InvalidInput(
                "The verifier was trained on this model's own answers, and cannot check another's: train one on rows "
                "of question, answer and label",
                "parameters.verifier",
            )
        return self.policy.model_copy(update={"n": 1, "greedy": False})

    def threshold(self, accuracy: float | None, mode: DecidingMode = "answer") -> float | None:
        """The confidence from which its calibration keeps this accuracy."""
        if accuracy is None:
            return None
        if self.guarantee and mode == self.mode:
            return self.guarantee.threshold(accuracy)
        if mode == "answer":
            needed = "answers that the model generated; collect questions with reference answers"
        else:
            needed = "supplied answers; train it on rows of question, answer and label"
        remedy = ", or review some of its answers" if mode == self.mode else ""
        cause = f"none can be promised, since the verifier was not calibrated on {needed}{remedy}"
        raise InvalidInput(cause, "parameters.accuracy")

    def candidate(
        self,
        question: Question,
        earlier: Sequence[Candidate],
        *,
        text: str,
        score: float | None,
        logprob: float,
        tokens: int,
        states: Mapping[int, ArrayLike],
        prompt_state: ArrayLike | None = None,
    ) -> Candidate:
        """One answer, less its reasoning, for a `Decider`. `states` has a `[width]` vector for each of `layers`."""
        if score is None:
            return Candidate("", None, logprob, tokens, readings=self._read({}, prompt_state))
        if self.policy and self.policy.by_words:
            key, declined = self._grader.key(text, replace(question, choices=None)), False
        else:
            before = [(each.text, each.key) for each in earlier if each.score is not None]
            key, declined = self._grader.key(text, question, before), self.mode == "answer" and declines(text)
        unfamiliar = self._is_unfamiliar(states[self.layer])
        return Candidate(key, score, logprob, tokens, unfamiliar, declined, self._read(states, prompt_state), text)

    def checked(self, reading: Reading) -> tuple[Candidate, list[Marked]]:
        """A supplied answer for a `Decider`, and its doubtful stretches. Only a verifier with a `checker` has this."""
        assert self.checker
        score, spans = self.checker.read(reading)
        unfamiliar = self._is_unfamiliar(reading.states[self.layer][-1])
        return Candidate(
            "", score, sum(reading.logprobs), len(reading.logprobs), unfamiliar, text=reading.answer
        ), spans

    @cached_property
    def digest(self) -> str:
        """Of all that decides. Two verifiers with one digest give the same decisions on the same answers."""
        return checksum(self._values(_DECIDING, exclude_defaults=True))

    def describe(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _DESCRIBED},
            "recipe": self.recipe and self.recipe.model_dump(mode="json"),
            "layers": sorted({*self.layers, *(self.running.layers if self.running else ())}),
            "mode": self.mode,
            "samples": self.policy and self.policy.n,
            "classes": self.classes,
            "token_scores": self.running is not None,
            "prune_horizon": self.pruning and self.pruning.horizon,
            "spans": self.checker is not None,
            "accuracies": self._offers(),
        }

    def to_bytes(self) -> bytes:
        """One file holds all of it, so that one rename replaces it."""
        values = self._values([field.name for field in fields(self)])
        return pack({"number" if name == "version" else name: value for name, value in values.items()})

    def save(self, folder: str | Path) -> None:
        """A server finds it as `<data_dir>/verifiers/<name>`."""
        with atomic_write(Path(folder) / WEIGHTS) as file:
            file.write(self.to_bytes())

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) / WEIGHTS
        try:
            values = unpack(path)
            values["version"] = values.pop("number", 1)
            if unknown := values.keys() - {field.name for field in fields(cls)}:
                raise InvalidInput(f"{path} has {min(unknown)}, which is new to this lasttoken: upgrade it")
            values |= {name: kind.model_validate(values[name]) for name, kind in _MODELS.items() if name in values}
            return cls(**values)
        except InvalidInput:
            raise
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise InvalidInput(f"{path} is not a {FORMAT}, or is damaged: {one_line(error)}") from None

    @cached_property
    def _grader(self) -> Grader:
        assert self.recipe
        return Grader(self.recipe.grading, entailment_model=self.recipe.entailment_model)

    def _offers(self) -> list[dict[str, float]]:
        """With the coverage that the test questions showed: calibration's own chose the threshold."""
        tested = (self.quality or {}).get("coverages", {})
        offers = self.guarantee.offers() if self.guarantee else []
        return [each | {"coverage": tested.get(f"{each['accuracy']:g}", each["coverage"])} for each in offers]

    def _is_unfamiliar(self, state: ArrayLike) -> bool:
        flags = self.unfamiliar(np.asarray(state)[None])
        return flags is not None and bool(flags[0])

    def _read(self, states: Mapping[int, ArrayLike], prompt_state: ArrayLike | None) -> dict[str, float]:
        rows = {layer: np.asarray(state)[None] for layer, state in states.items()}
        readings = self.readings(rows, None if prompt_state is None else np.asarray(prompt_state)[None])
        return {name: float(logits[0]) for name, logits in readings.items()}

    def _values(self, names: Sequence[str], exclude_defaults: bool = False) -> dict[str, Any]:
        return {
            name: value.model_dump(mode="json", exclude_defaults=exclude_defaults) if name in _MODELS else value
            for name in names
            if (value := getattr(self, name)) is not None
        }
