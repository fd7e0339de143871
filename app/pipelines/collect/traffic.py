"""The server's recordings as a dataset."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from ...core.errors import InvalidInput
from ...core.files import atomic_write
from ...data.dataset import Dataset
from ...data.question import Question
from ...data.tables import Record, TableReading
from ...review.traffic import Recorded, Traffic
from ...store.states import TRAFFIC
from ..context import Context
from .settings import CollectSettings

_DAY = 86400


class Recordings(Dataset):
    """As they were when the job began. The oldest go meanwhile, so an unfinished store keeps them for a resume."""

    verifier: str | None = None
    rows: list[dict[str, Any]] = Field([], repr=False)

    @classmethod
    def of(cls, settings: CollectSettings, context: Context) -> "Recordings":
        if context.resume and (kept := settings.output / TRAFFIC).is_file():
            return cls.model_validate_json(kept.read_bytes())
        since = settings.traffic_days and time.time() - settings.traffic_days * _DAY
        recorded = list(Traffic(context.data_dir).recorded(settings.traffic_of, since))
        if len(names := sorted({each.verifier for each in recorded if each.verifier})) > 1:
            raise InvalidInput(f"the traffic went to several verifiers: choose among {', '.join(names)}", "traffic_of")
        verifier = settings.recipe_of or next(iter(names), None)
        recipe = (verifier and context.predictor.verifier(verifier)["recipe"]) or {}
        return cls(verifier=verifier, rows=_rows(recorded, recipe))

    @property
    def source_name(self) -> str:
        return "The recorded traffic"

    @property
    def needs_references(self) -> bool:
        return False

    def records(self, reading: TableReading) -> Iterator[Record]:
        return (Record(f"The recorded answer {row['id']}", list(row.items())) for row in self.rows)

    def keep_in(self, store: Path) -> None:
        with atomic_write(store / TRAFFIC) as file:
            file.write(json.dumps({"verifier": self.verifier, "rows": self.rows}).encode())


def _rows(recorded: list[Recorded], recipe: dict[str, Any]) -> list[dict[str, Any]]:
    """Each question once, to be asked afresh, and then each answer that has a label."""
    questions: dict[str, dict[str, Any]] = {}
    labelled = []
    for each in recorded:
        with suppress(InvalidInput):  # token ids, or a conversation that asks nothing
            question = Question.of(each.input)
            question = question.with_listed_choices() if "choices" in recipe.get("from_rows", ()) else question
            shared = {"role": "system", "content": recipe.get("system_prompt")}
            row = replace(question, history=[turn for turn in question.history if turn != shared]).as_input()
            if each.mode != "check":
                questions.setdefault(question.key, row | {"id": each.answer_id})
            if each.label is not None and each.answer is not None:
                labelled.append(row | {"id": f"{each.answer_id}-given", "answer": each.answer, "label": each.label})
    return [*questions.values(), *labelled]
