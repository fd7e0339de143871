"""The answers that a review may ask about: to held-out questions and to recorded ones, none of which trained it."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from ..answer.replay import NEVER
from ..data.question import Question
from ..evaluation.held_out import HeldOut, read_held_out
from ..verifier.verifier import Verifier
from .sequence import PILOT_SHARE, Entry
from .traffic import ID_PREFIX

MAX_RECORDS, MAX_POOL = 20_000, 10_000  # the newest records that are read, and the questions that are kept of them


class Item(BaseModel):
    """With no confidence, which would sway the judgement."""

    answer_id: str
    question: str
    answer: str
    fields: dict[str, str] = Field(description="What the prompt had beside the question, such as a passage.")
    history: list[dict[str, Any]] = Field(description="The turns before the question.")

    @classmethod
    def of(cls, answer_id: str, question: Question, answer: str | None) -> "Item":
        rest: dict[str, Any] = {"fields": question.fields, "history": question.history}
        return cls(answer_id=answer_id, question=question.shown, answer=answer or "", **rest)


@dataclass(frozen=True)
class ReviewPool:
    """Of one version, within one transaction."""

    database: sqlite3.Connection
    name: str
    verifier: Verifier
    folder: Path  # of that version
    changed: float  # traffic from before then is unlike today's, and would flatter a new version

    def entries(self, since: float, has_fallen: bool) -> list[Entry]:
        """One of each question, in an order that only its content decides.

        Once any level of this version `has_fallen`, its held-out questions are of the past, and only traffic counts.
        """
        found: dict[str, tuple[str, float]] = {}
        for id, each in () if has_fallen else self._held_out.items():
            if not self._is_outdated(each):
                found[self._bare(each.question).likeness] = id, each.confidence
        rows = self.database.execute(
            "SELECT id, input, confidence, unfamiliar, reason FROM answers WHERE number IN (SELECT number FROM answers "
            "WHERE digest = ? AND time >= ? AND as_calibrated ORDER BY number DESC LIMIT ?) ORDER BY number",
            (self.verifier.digest, max(since, self.changed), MAX_RECORDS),
        )
        seen, system = self.verifier.seen, self.verifier.recipe and self.verifier.recipe.system_prompt
        recorded: dict[str, tuple[str, float]] = {}
        under_system: dict[str, str] = {}  # as a training row with the shared system turn had it
        for id, given, confidence, unfamiliar, reason in rows:
            is_barred = confidence is None or unfamiliar or reason in ("declined", "cut_off")
            if (key := (question := self._bare(self._question(given))).likeness) not in recorded:
                recorded[key] = id, NEVER if is_barred else confidence
                under_system[key] = question.under(system).likeness if system else key
        is_new = ~(seen.has(recorded) | seen.has(under_system.values())) if seen else [True] * len(recorded)
        found = dict(compress(recorded.items(), is_new)) | found
        hashed = sorted((self._hash(key), each) for key, each in found.items())[:MAX_POOL]
        return [Entry(id, float(confidence), key[-1] < 256 * PILOT_SHARE) for key, (id, confidence) in hashed]

    def items(self, ids: Sequence[str]) -> list[Item]:
        """Without those whose records are gone."""
        items = []
        for id in ids:
            if row := self.database.execute("SELECT input, answer FROM answers WHERE id = ?", (id,)).fetchone():
                items.append(Item.of(id, self._question(row["input"]), row["answer"]))
            elif held := self._held_out.get(id):
                items.append(Item.of(id, held.question, held.answer))
        return items

    @cached_property
    def _held_out(self) -> dict[str, HeldOut]:
        return {f"held_{self._hash(str(at)).hex()[:24]}": each for at, each in enumerate(read_held_out(self.folder))}

    def _is_outdated(self, held: HeldOut) -> bool:
        if not (self.changed and held.item and held.item.startswith(ID_PREFIX)):
            return False
        newer = "SELECT 1 FROM answers WHERE id = ? AND time >= ?"
        is_newer = self.database.execute(newer, (held.item, self.changed)).fetchone()
        return not (is_newer or self._bare(held.question).likeness in self._still_asked)

    @cached_property
    def _still_asked(self) -> set[str]:
        """Of any version, since the change. A store knows a repeated question by the id of its first answer."""
        newest = "SELECT input FROM answers WHERE verifier = ? AND time >= ? ORDER BY number DESC LIMIT ?"
        rows = self.database.execute(newest, (self.name, self.changed, MAX_RECORDS))
        return {self._bare(self._question(given)).likeness for (given,) in rows}

    def _bare(self, question: Question) -> Question:
        """Without the recipe's own system turn, which a request may bring or leave out."""
        shared = {"role": "system", "content": self.verifier.recipe and self.verifier.recipe.system_prompt}
        return replace(question, history=[turn for turn in question.history if turn != shared])

    def _question(self, given: str) -> Question:
        recipe = self.verifier.recipe
        return recipe.question(json.loads(given)) if recipe else Question.of(json.loads(given))

    def _hash(self, key: str) -> bytes:
        return hashlib.sha256(f"{self.verifier.digest} {key}".encode()).digest()
