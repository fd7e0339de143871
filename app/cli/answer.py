"""`lasttoken answer`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from ..api.schemas import FilledText, Integer, Number, Seed, input_seeds, parse
from ..core.errors import InvalidInput
from ..core.files import explaining_disk_errors
from ..core.settings import Settings
from ..data.examples import Asked, read_questions
from ..data.tables import Notes
from ..data.tables.text import read_lines
from ..pipelines.collect.source import Source, TableSettings
from ..pipelines.context import Context
from ..pipelines.kinds import LOADING_SETTINGS, MODEL_SETTINGS
from ..verifier.recipe import Recipe
from ..verifier.verifier import FOLDER, Verifiers, check_name
from .jobs import Url
from .options import options_from
from .progress import progress_bar

QUESTIONS_PER_REQUEST = 64
_IN_FLIGHT = 3  # a request's last rounds have few rows, and the next one fills the batch
_PRINTED = ("answer", "confidence", "score", "unfamiliar", "samples", "tokens_spent", "generated")
_OPERATORS = ("data_dir", "trust_remote_code", *MODEL_SETTINGS)


class AnswerSettings(TableSettings):
    verifier: FilledText = Field(description="A trained verifier's name.")
    accuracy: Number | None = Field(None, gt=0, le=1, description="Abstain, so that this share of answers is right.")
    n: Integer | None = Field(None, ge=1, description="The most samples per question. Default: the calibrated one.")
    seed: Seed = Field(0, description="With the question's number, it fixes each sample.")


def register(app: typer.Typer) -> None:
    own = options_from(AnswerSettings, AnswerSettings.model_fields.keys() - {"choice_key"})
    app.command()(options_from(Settings, _OPERATORS)(own(answer)))


def answer(
    file: Annotated[Path, typer.Argument(help="A table with the column question, or a .txt file with one a line.")],
    url: Url = None,
    **values: Any,
) -> None:
    """Answer each question of a file, or abstain. Prints one JSON object a line."""
    operator = {name: values.pop(name) for name in _OPERATORS if name in values}
    if url and (unused := [name for name in LOADING_SETTINGS if name in operator]):
        raise InvalidInput(f"With url the server's own model is used, so {unused[0]} cannot be set")
    settings, notes = parse(AnswerSettings, values), Notes()
    context = Context(parse(Settings, operator), url=url)
    with explaining_disk_errors():
        recipe = _recipe(settings.verifier, context)
        questions = list(_read(file, settings, recipe, notes))  # a bad row fails now, not hours in
    if not questions:
        raise InvalidInput(f"{file} has no questions")
    seeds, warnings = input_seeds(settings.seed, len(questions)), dict.fromkeys(notes.sentences())
    parameters = settings.model_dump(include={"verifier", "accuracy", "n"}) | {"mode": "answer", "encoding": "base64"}

    def ask(part: slice) -> tuple[slice, dict[str, Any]]:
        inputs = [[*each.history, {"role": "user", "content": each.prompt}] for each in questions[part]]
        try:
            return part, context.predict({"inputs": inputs, "parameters": parameters | {"seed": seeds[part]}})
        except InvalidInput as error:
            if place := (error.field or "").removeprefix("inputs[").removesuffix("]"):
                error.field = (
                    questions[part][int(place)].where if place.isdecimal() else place.removeprefix("parameters.")
                )
            raise

    parts = (slice(start, start + QUESTIONS_PER_REQUEST) for start in range(0, len(questions), QUESTIONS_PER_REQUEST))
    given = samples = 0
    output = sys.stdout  # a running bar would send prints to its own stream
    with context, progress_bar("answer", output.isatty()) as bar:
        for part, reply in context.map_shards(ask, parts, _IN_FLIGHT):
            for row, asked in enumerate(questions[part]):
                own = ({} if asked.id is None else {"id": asked.id}) | {"question": asked.question}
                line = own | {key: reply[key][row] for key in _PRINTED if key in reply}
                print(json.dumps(line, ensure_ascii=False), file=output, flush=True)
            given += sum(each is not None for each in reply["answer"])
            samples += sum(reply["samples"])
            warnings |= dict.fromkeys([reply["warning"]] if "warning" in reply else [])
            bar.progress(min(part.stop, len(questions)), len(questions), "questions")
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(f"Answered {given} of {len(questions)}, with {samples / len(questions):.1f} samples each.", err=True)


def _recipe(name: str, context: Context) -> Recipe:
    """An empty one stands in for none, so that it is the service that says why there is no answer mode."""
    if not context.url:
        return Verifiers(context.data_dir / FOLDER).get(name).recipe or Recipe()
    with context.client() as client:
        return Recipe.model_validate(client.get(f"/verifiers/{check_name(name)}")["recipe"] or {})


def _read(file: Path, settings: AnswerSettings, recipe: Recipe, notes: Notes) -> Iterator[Asked]:
    if file.suffix.lower() == ".txt":
        lines = enumerate(map(str.strip, read_lines(file, settings.reading([], [], notes).encoding)), 1)
        yield from (Asked(f"{file}, line {number}", None, line, line, [], ()) for number, line in lines if line)
        return
    reading = settings.model_dump(include=set(TableSettings.model_fields))
    template = recipe.prompt_template if recipe.template_columns else None
    source = parse(Source, reading | {"input_file": file, "prompt_template": template, "mode": "generate"})
    for asked in read_questions(source, notes):
        if lacking := ", ".join(name for name in recipe.template_columns if name not in asked.filled):
            raise InvalidInput(f"{asked.where}: the verifier's prompt_template needs the column {lacking}")
        yield asked
