"""An upstream judge in the person's place."""

from collections.abc import Sequence

from ..core.settings import Settings
from ..data.question import Question
from ..grading.grader import Grader
from ..grading.labels import Attempt
from .desk import Desk, Mark
from .pool import Item


def judge_items(desk: Desk, name: str, items: Sequence[Item], judge: str, settings: Settings) -> None:
    """Where it cannot tell, that is a skip. The certificate names it."""
    attempts = [Attempt(each.answer, None, Question(each.question, each.fields, None, each.history)) for each in items]
    labels = Grader("judge", settings, judge=judge).label(attempts)
    marks: dict[str, Mark] = {
        item.answer_id: label.value if label and label.value is not None else "skip"
        for item, label in zip(items, labels, strict=True)
    }
    desk.label(name, marks, f"judge {judge}")
