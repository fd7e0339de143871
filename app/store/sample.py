"""A row of the state store."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ..data.choices import listed
from ..data.conversations import Turn
from ..data.question import Question
from ..data.spans import MarkedSpan
from ..model.reasoning import answer_of

LabelSource = Literal["rule", "model", "judge", "person", "dataset", "made", "feedback"]
"""A dataset's column does not say who filled it. `made` and `feedback` labels may train, and never certify."""

_OF_TOKENS = ("token_ends", "token_logprobs")
_RARE = ("target", "choices", "fields", "history", "spans", "answer_start", "columns", "prompt_digest", "corrected")


class Sample(BaseModel):
    """One answer or one text.

    Four things gather samples: an `item` is one row of the dataset, a `question_key` one prompt, a `likeness` its
    near copies, and a `group` whatever the dataset says belongs together, such as a passage or a minimal pair.
    """

    id: str
    item: str | None = Field(None, description="The id of the dataset's row. A store that is read always gives it.")
    group: str
    text: str
    label: Literal[0, 1] | None
    label_source: LabelSource | None = Field(None, description="With no label, who could not tell.")
    label_reason: str | None = None
    hit_cap: Literal[0, 1]
    n_tokens: int
    answer_start: int | None = Field(None, description="How many of the text's characters are reasoning.")
    mean_logprob: float | None = Field(None, allow_inf_nan=False)
    question: str | None = Field(None, description="With its choices under it.")
    vote: str | None = Field(None, description="What a majority vote counts it as. Unset, its text.")
    generated: bool | None = Field(None, description="The model wrote it. Unset, the writer did not say.")
    target: str | float | None = Field(None, description="A class or a number, where a label is not right or wrong.")
    references: list[str] | None = Field(None, description="The right answers. Empty, every answer is wrong.")
    choices: dict[str, str] | None = Field(None, description="The options of a multiple choice, by label.")
    fields: dict[str, str] | None = Field(None, description="What the template took beside the question.")
    history: list[Turn] | None = Field(None, description="The row's own turns before the question.")
    spans: list[MarkedSpan] | None = Field(None, description="What is wrong in the text. Unset, nobody marked it.")
    token_ends: list[int] | None = Field(None, description="Of a given answer whose tokens are all kept.")
    token_logprobs: list[float] | None = None
    columns: dict[str, Any] | None = Field(None, description="The dataset's other columns.")
    prompt_digest: str | None = Field(None, description="In version 2, what stood for fields and history.")
    corrected: bool | None = Field(None, description="Its label was set by itself, and another grading keeps it.")

    @model_validator(mode="after")
    def _cut_off_has_no_label(self) -> Self:
        if self.hit_cap:
            self.label = self.target = self.label_source = self.label_reason = None
        return self

    @staticmethod
    def asking(question: Question) -> dict[str, Any]:
        """The fields that hold a question: `Sample(**Sample.asking(question), ...).asked` gives it back."""
        own = {"fields": dict(question.fields) or None, "history": list(question.history) or None}
        return own | {"question": question.shown, "choices": question.choices}

    @property
    def asked(self) -> Question:
        """Of a text that answers no question, that text."""
        text = self.text if self.question is None else self.question
        text = text.removesuffix(f"\n{listed(self.choices)}") if self.choices else text
        return Question(text, self.fields or {}, self.choices, self.history or ())

    @property
    def answer(self) -> str:
        """Its text without the reasoning."""
        return answer_of(self.text, self.answer_start or 0)

    @property
    def question_key(self) -> str:
        return self.prompt_digest or self.asked.key

    @property
    def likeness(self) -> str:
        return self.prompt_digest if self.prompt_digest and not self.fields else self.asked.likeness

    @property
    def unanswerable(self) -> bool:
        return self.references == []

    @property
    def standing(self) -> str:
        if self.label is not None:
            return "right" if self.label else "wrong"
        return "cut_off" if self.hit_cap else "unlabelled" if self.target is None else "with_target"

    def correct(self, label: Literal[0, 1] | None) -> None:
        self.label, self.corrected, self.label_source, self.label_reason = label, True, "person", "corrected"

    def line(self) -> bytes:
        return self.model_dump_json(exclude=self._unset()).encode() + b"\n"

    def flat(self) -> dict[str, Any]:
        """With the dataset's columns beside the store's own. One that has the name of those becomes `columns.NAME`."""
        own = self.model_dump(exclude={"columns", "fields", "prompt_digest", *_OF_TOKENS, *self._unset()})
        kept = ((self.fields or {}) | (self.columns or {})).items()
        return own | {f"columns.{name}" if name in Sample.model_fields else name: value for name, value in kept}

    def _unset(self) -> set[str]:
        return {name for name in (*_RARE, *_OF_TOKENS) if getattr(self, name) is None}
