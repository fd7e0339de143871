"""`held_out.jsonl`: the decisions on questions that had no labels and trained nothing, for a review to draw from."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ..core.errors import InvalidInput
from ..data.question import Question

FILE = "held_out.jsonl"


class HeldOut(BaseModel):
    item: str | None = None  # the id of its row, which for traffic is an answer's
    question: Question
    answer: str
    confidence: float


def held_out_bytes(decisions: Iterable[HeldOut]) -> bytes:
    return "".join(f"{each.model_dump_json()}\n" for each in decisions).encode()


def read_held_out(folder: Path) -> list[HeldOut]:
    try:
        return list(map(HeldOut.model_validate_json, (folder / FILE).read_bytes().splitlines()))
    except FileNotFoundError:
        return []
    except ValidationError:
        raise InvalidInput(f"{folder / FILE} is damaged: train the verifier again") from None
