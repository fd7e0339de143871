"""The questions and answers that prompts are built from: a JSONL file, or made-up text of like lengths."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from lasttoken.core.errors import InvalidInput

ROWS_NEEDED = 700
_NAMES = ("Ana", "Ben", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "June")
_THINGS = ("apples", "stamps", "books", "marbles", "tickets", "pencils", "eggs", "shells", "coins", "plants")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@dataclass(frozen=True)
class Question:
    question: str
    answer: str


def read_questions(path: Path) -> list[Question]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{path} cannot be read as UTF-8 text: {error}") from None
    rows = [_parse(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if len(rows) < ROWS_NEEDED:
        raise InvalidInput(f"{path} has {len(rows)} rows, and the workloads need {ROWS_NEEDED}")
    return rows


def _parse(line: str, place: str) -> Question:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise InvalidInput(f"{place} is not JSON: {error}") from None
    fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    question, answer = fields.get("question"), fields.get("answer")
    if not (isinstance(question, str) and isinstance(answer, str) and question):
        raise InvalidInput(f'{place} needs the strings "question" and "answer"')
    return Question(question, answer)


def made_up_questions() -> list[Question]:
    """Word problems with about the mean and spread of GSM8K's lengths."""
    chance = random.Random(0)
    return [_word_problem(chance) for _ in range(ROWS_NEEDED)]


def _word_problem(chance: random.Random) -> Question:
    name, things, total = chance.choice(_NAMES), chance.choice(_THINGS), chance.randint(2, 99)
    story, steps = [f"{name} has {total} {things}."], []
    for _ in range(round(chance.lognormvariate(1.17, 0.42)) or 1):
        day, count = chance.choice(_DAYS), chance.randint(2, 60)
        story.append(f"On {day}, {chance.choice(_NAMES)} gives {name} {count} more.")
        addition = f"{total} + {count} = <<{total}+{count}={total + count}>>{total + count}"
        steps.append(f"After {day}, {name} has {addition} {things}.")
        total += count
    story.append(f"How many {things} does {name} have now?")
    return Question(" ".join(story), "\n".join([*steps, f"#### {total}"]))
