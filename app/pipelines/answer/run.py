import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ...api.request import input_seeds
from ...client.connection import Body
from ...core.errors import Conflict, InvalidInput
from ...core.files import atomic_path
from ...core.strict import parse
from ...data.examples import Asked, read_questions
from ...data.tables import Notes
from ...data.tables.text import read_lines
from ...verifier.recipe import Recipe
from ..collect.source import Source, TableSettings
from ..context import Context, JobResult
from ..replies import keeping_replies, replies_folder
from .settings import AnswerSettings

QUESTIONS_PER_REQUEST = 64
_IN_FLIGHT = 3  # a request's last rounds have few rows, and the next one fills the batch
_WRITTEN = (
    *("answer", "reason", "confidence", "answered_by", "answer_id"),
    *("score", "unfamiliar", "samples", "tokens_spent", "hit_cap", "generated"),
)


def run(settings: AnswerSettings, context: Context) -> JobResult:
    output, notes = settings.output, Notes()
    if output and output.exists() and not (settings.overwrite or replies_folder(output).exists()):
        raise Conflict(f"{output} is finished, and nothing is left to resume: set overwrite to replace it")
    verifier = context.predictor.verifier(settings.verifier)
    # An empty recipe stands in for none, so that it is the service that says why there is no answer mode.
    recipe = Recipe.model_validate(verifier["recipe"] or {})
    if not (questions := list(_read(settings, recipe, notes))):  # a bad row fails now, not hours in
        raise InvalidInput(f"{settings.input_file} has no questions")
    context.warn(*notes.sentences())
    seeds = input_seeds(settings.seed, len(questions))
    parameters = settings.model_dump(include={"verifier", "accuracy", "n"}) | {"mode": "answer", "encoding": "base64"}

    def without_states(body: Body) -> Body:
        return {
            key: value
            for key, value in context.predict(body).items()
            if key in (*_WRITTEN, "warning", "fingerprint", "dtype")
        }

    def ask(start: int) -> tuple[list[Asked], Body]:
        part = slice(start, start + QUESTIONS_PER_REQUEST)
        inputs = [[*each.history, {"role": "user", "content": each.prompt}] for each in questions[part]]
        try:
            return questions[part], predict({"inputs": inputs, "parameters": parameters | {"seed": seeds[part]}})
        except InvalidInput as error:
            if place := (error.field or "").removeprefix("inputs[").partition("]")[0]:
                error.field = (
                    questions[part][int(place)].where if place.isdecimal() else place.removeprefix("parameters.")
                )
            raise

    tally = _Tally()
    with ExitStack() as closing:
        predict, file = without_states, sys.stdout
        if output:
            version = {name: value for name, value in verifier.items() if name != "audit"}
            predict = closing.enter_context(keeping_replies(output, context, without_states, version))
            file = closing.enter_context(closing.enter_context(atomic_path(output)).open("w", encoding="utf-8"))
        context.progress(0, len(questions), "questions")
        for part, reply in context.map_shards(ask, range(0, len(questions), QUESTIONS_PER_REQUEST), _IN_FLIGHT):
            for row, asked in enumerate(part):
                line = ({} if asked.id is None else {"id": asked.id}) | {"question": asked.question}
                line |= {key: reply[key][row] for key in _WRITTEN if key in reply}
                print(json.dumps(line, ensure_ascii=False), file=file, flush=True)
                tally.add(line)
            context.warn(*filter(None, [reply.get("warning")]))
            context.progress(tally.questions, len(questions), "questions")
    return JobResult(settings.output_paths(context.data_dir), tally.report())


class _Tally:
    def __init__(self) -> None:
        self.questions = self._given = self._samples = 0
        self._reasons = Counter[str]()

    def add(self, line: dict[str, Any]) -> None:
        self.questions += 1
        self._given += line["answer"] is not None
        self._samples += line["samples"]
        self._reasons.update(filter(None, [line.get("reason")]))

    def report(self) -> dict[str, Any]:
        samples = self._samples / self.questions
        verdict = f"Answered {self._given} of {self.questions}, with {samples:.1f} samples each."
        if reasons := ", ".join(f"{count} {reason}" for reason, count in self._reasons.most_common()):
            verdict += f" Abstained: {reasons}."
        counts = {"questions": self.questions, "answered": self._given, "reasons": dict(self._reasons)}
        return {"verdict": verdict, **counts, "mean_samples": samples}


def _read(settings: AnswerSettings, recipe: Recipe, notes: Notes) -> Iterator[Asked]:
    file = settings.input_file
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
