"""`lasttoken grade`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from ..core.errors import InvalidInput
from ..core.settings import Settings
from ..core.strict import parse
from ..data.dataset import Dataset, TableSettings
from ..data.examples import Example, Findings, read_examples
from ..grading.grader import DEFAULT_GRADING, Grading, TakesGradingFunction
from ..grading.labels import Attempt, Label
from ..grading.rows import agreement
from ..model.reasoning import answer_of
from ..upstream.receipts import digest
from .options import options_from

_SETTINGS = ["entailment_model", "device", "upstream", "upstream_timeout_seconds", "upstream_concurrency", "data_dir"]


class _Options(TakesGradingFunction, TableSettings):
    grading: Grading = Field(DEFAULT_GRADING, description="How an answer is compared with the references.")
    skip_bad_rows: bool = Dataset.model_fields["skip_bad_rows"]  # type: ignore[assignment]


class _Answers(Dataset):
    judge: str | None = None

    @property
    def needs_references(self) -> bool:
        return not self.judge

    @property
    def grades_labelled_rows(self) -> bool:
        return True


def register(app: typer.Typer) -> None:
    @app.command()
    @options_from(Settings, _SETTINGS)
    @options_from(_Options)
    def grade(
        file: Annotated[Path, typer.Argument(help="A table with the columns question, answer and reference.")],
        **values: Any,
    ) -> None:
        """Label the answers in a file, and say how often that agrees with its own labels."""
        settings = parse(Settings, {name: values.pop(name) for name in _SETTINGS if name in values})
        options, findings = parse(_Options, values), Findings()
        receipts = settings.data_dir / f".grade-{digest(str(file.resolve()))[:16]}.receipts"
        grader = options.grader(settings, receipts)

        def check(example: Example) -> None:
            if example.answer is None:
                raise InvalidInput("a row needs a question and an answer to grade")
            grader.understood(example.references or (), example.question)

        dataset = _Answers(input_file=file, mode="embed", **options.model_dump(exclude={"grading"}))
        examples = list(read_examples(dataset, findings, check))
        labels = grader.label([Attempt(answer_of(e.answer or ""), e.references, e.question) for e in examples])
        if not any(labels):
            raise InvalidInput(f"{file} has no references: give it the column answers, or use the grading judge")
        for example, label in zip(examples, labels, strict=True):
            own = {"label": label.value, "source": label.source, "reason": label.reason} if label else {"label": None}
            given = {} if example.label is None else {"file_label": example.label}
            typer.echo(json.dumps({"id": example.id, **own, **given}, ensure_ascii=False))
        receipts.unlink(missing_ok=True)
        skipped = [f"Skipped {each['row']}: {each['cause']}" for each in findings.skipped]
        summary = _summary(labels, [each.label for each in examples])
        if count := sum(each.references == [] for each in examples):
            summary.append(f"Unanswerable, so every answer is wrong: {count:,}. An empty list of references says that.")
        typer.echo("\n".join([*findings.notes.sentences(), *skipped, *summary]), err=True)


def _summary(labels: list[Label | None], known: list[Any]) -> list[str]:
    words = {1: "right", 0: "wrong", None: "undecided"}
    counts = Counter(words[label.value] if label else "without references" for label in labels)
    lines = [", ".join(f"{count:,} {name}" for name, count in counts.most_common()) + "."]
    if (found := agreement(labels, known))["compared"]:
        lines.append(f"Agreement with the file's {found['compared']:,} labels: {found['agreement']:.3f}.")
    if found["rights_that_are_right"] is not None:
        lines.append(f"Of the answers graded right, the file calls {found['rights_that_are_right']:.3f} right.")
    return lines
