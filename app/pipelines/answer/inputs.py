"""A file's rows as inputs of `/predict`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...core.errors import InvalidInput
from ...data.dataset import Dataset, TableSettings
from ...data.examples import Findings, read_examples, read_questions
from ...data.question import Question
from ...data.tables import ReadingNotes
from ...data.tables.text import read_lines
from ...verifier.recipe import Recipe
from .settings import AnswerSettings


@dataclass(frozen=True)
class InputRow:
    where: str
    id: str | None
    question: Question
    answer: str | None = None  # to be checked

    def as_written(self) -> dict[str, Any]:
        own = {"id": self.id, "question": self.question.shown, "answer": self.answer}
        return {name: value for name, value in own.items() if value is not None}


def read_inputs(settings: AnswerSettings, recipe: Recipe | None, notes: ReadingNotes) -> list[InputRow]:
    """All at once, so that a bad row fails now and not hours in. With no recipe, the service says what is wrong."""
    if not (rows := list(_rows(settings, recipe or Recipe(), notes))):
        raise InvalidInput(f"{settings.input_file} has no questions")
    for row in rows:
        try:
            if recipe:
                recipe.render(recipe.question(row.question.as_input()))
        except InvalidInput as error:
            raise InvalidInput(f"{row.where}: {error}") from None
    return rows


def _rows(settings: AnswerSettings, recipe: Recipe, notes: ReadingNotes) -> Iterator[InputRow]:
    file, reading = settings.input_file, settings.model_dump(include=set(TableSettings.model_fields))
    dataset = Dataset(**reading, input_file=file, prompt_template=recipe.prompt_template, mode="check")
    if settings.mode == "check":
        yield from (
            InputRow(each.where, each.id, each.question, each.answer)
            for each in read_examples(dataset, Findings(notes))
        )
    elif file.suffix.lower() == ".txt":
        lines = enumerate(map(str.strip, read_lines(file, settings.reading([], [], notes).encoding)), 1)
        yield from (InputRow(f"{file}, line {number}", None, Question(line)) for number, line in lines if line)
    else:
        yield from (InputRow(*asked) for asked in read_questions(dataset, notes))
