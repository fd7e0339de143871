import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ...api.reply import DecisionColumns
from ...api.request import input_seeds
from ...client.connection import Body
from ...core.errors import Conflict, InvalidInput
from ...core.files import atomic_path
from ...data.tables import ReadingNotes
from ...verifier.recipe import Recipe
from ..context import Context, JobResult
from ..replies import Predict, keeping_replies, replies_folder
from .inputs import InputRow, read_inputs
from .settings import AnswerSettings

QUESTIONS_PER_REQUEST = 64
_IN_FLIGHT = 3  # a request's last rounds have few rows, and the next one fills the batch
_WRITTEN = (*DecisionColumns.model_fields, "score", "unfamiliar", "hit_cap", "generated")
Line = dict[str, Any]


def run(settings: AnswerSettings, context: Context) -> JobResult:
    output, notes = settings.output, ReadingNotes()
    verifier = context.predictor.verifier(settings.verifier)
    rows = read_inputs(settings, verifier["recipe"] and Recipe.model_validate(verifier["recipe"]), notes)
    context.warn(*notes.sentences())
    if output and output.exists() and not settings.overwrite:
        return JobResult([output], _report(_finished(output, rows, settings)))

    def without_states(body: Body) -> Body:
        kept = (*_WRITTEN, "warning", "fingerprint", "dtype")
        return {key: value for key, value in context.predict(body).items() if key in kept}

    predict: Predict = without_states
    lines, file = [], sys.stdout
    with ExitStack() as closing:
        if output:
            version = {name: value for name, value in verifier.items() if name in ("version", "quality", "recipe")}
            predict = closing.enter_context(keeping_replies(output, context, without_states, version))
            file = closing.enter_context(closing.enter_context(atomic_path(output)).open("w", encoding="utf-8"))
        for line in _decided(rows, settings, predict, context):
            print(json.dumps(line, ensure_ascii=False), file=file, flush=True)
            lines.append(line)
    return JobResult(settings.output_paths(context.data_dir), _report(lines))


def _decided(rows: list[InputRow], settings: AnswerSettings, predict: Predict, context: Context) -> Iterator[Line]:
    seeds = input_seeds(settings.seed, len(rows))
    parameters = settings.model_dump(include={"mode", "verifier", "accuracy", "n", "fallback"}) | {"encoding": "base64"}

    def ask(start: int) -> tuple[int, Body]:
        part = slice(start, start + QUESTIONS_PER_REQUEST)
        own = {"answers": [row.answer for row in rows[part]]} if settings.mode == "check" else {"seed": seeds[part]}
        try:
            return start, predict(
                {"inputs": [row.question.as_input() for row in rows[part]], "parameters": parameters | own}
            )
        except InvalidInput as error:
            name, _, place = (error.field or "").removeprefix("parameters.").partition("[")
            is_of_a_row = name in ("inputs", "answers") and (place := place.partition("]")[0]).isdecimal()
            error.field = rows[part][int(place)].where if is_of_a_row else name or None
            raise

    context.progress(0, len(rows), "questions")
    for start, reply in context.map_shards(ask, range(0, len(rows), QUESTIONS_PER_REQUEST), _IN_FLIGHT):
        for at, row in enumerate(part := rows[start : start + QUESTIONS_PER_REQUEST]):
            yield _asked(row, settings) | {key: reply[key][at] for key in _WRITTEN if key in reply}
        context.warn(*filter(None, [reply.get("warning")]))
        context.progress(start + len(part), len(rows), "questions")


def _asked(row: InputRow, settings: AnswerSettings) -> Line:
    return row.as_written() | {"verifier": settings.verifier, "accuracy": settings.accuracy}


def _finished(output: Path, rows: list[InputRow], settings: AnswerSettings) -> list[Line]:
    """A resumed run may find its finished work. It must not replace another file, or pass that off as its own."""
    with suppress(ValueError, TypeError, KeyError), output.open(encoding="utf-8") as file:
        lines = list(map(json.loads, file))
        if all(line | _asked(row, settings) == line for line, row in zip(lines, rows, strict=True)):
            shutil.rmtree(replies_folder(output), ignore_errors=True)
            return lines
    raise Conflict(
        f"{output} does not hold the answers to these questions, by this verifier and at this accuracy: "
        "set overwrite to replace it"
    )


def _report(lines: list[Line]) -> dict[str, Any]:
    reasons = Counter(line["reason"] for line in lines if line.get("reason"))
    if "accepted" in lines[0]:
        counts = {"accepted": sum(line["accepted"] for line in lines)}
        verdict, otherwise = f"Accepted {counts['accepted']} of {len(lines)}.", "Flagged"
    else:
        samples = sum(line["samples"] for line in lines) / len(lines)
        counts = {"answered": sum(line["answer"] is not None for line in lines), "mean_samples": samples}
        verdict, otherwise = (
            f"Answered {counts['answered']} of {len(lines)}, with {samples:.1f} samples each.",
            "Abstained",
        )
        for name, count in Counter(line.get("answered_by") for line in lines).items():
            verdict += "" if name in (None, "local") else f" {name} gave {count} of those answers."
    if reasons:
        verdict += f" {otherwise}: {', '.join(f'{count} {reason}' for reason, count in reasons.most_common())}."
    return {"verdict": verdict, "questions": len(lines), **counts, "reasons": dict(reasons)}
