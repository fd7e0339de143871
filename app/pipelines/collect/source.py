"""A job's examples. All are read once before the model is used, so that a bad row fails now and not hours in."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from ...checking.made import made_answers
from ...core.errors import InvalidInput
from ...data.examples import Example, Findings, read_examples
from ...grading.choices import picked
from ...grading.declining import declines
from ...model.reasoning import answer_of
from ...upstream.client import Reply, upstream
from ..context import Context
from .defaults import with_recipe
from .settings import CollectSettings
from .traffic import Recordings

_TAUGHT_AT_ONCE = 64
_TEACHERS_TOKENS = 4096  # room to reason


class CollectedExamples:
    """Its `settings` are the job's, with what a verifier's recipe and the dataset's columns add."""

    def __init__(self, given: CollectSettings, context: Context) -> None:
        self.recordings = Recordings.of(given, context) if given.traffic else None
        self.settings = with_recipe(given, self.recordings.verifier if self.recordings else given.recipe_of, context)
        self.grader = self.settings.grader(context.settings, self.settings.receipts)
        self.dataset = self.settings.as_dataset()
        if self.recordings:
            reading = self.settings.model_dump(include={"prompt_template", "limit", "skip_bad_rows"})
            self.dataset = self.recordings.model_copy(update=reading)
        self._context = context

        self.findings, self.kinds, self.parts = Findings(), Counter[str](), set[str]()
        ids, has_spans = set(), False
        for example in self._read(self.findings):
            self.kinds[example.kind] += 1
            self.parts.update(example.question.parts)
            has_spans |= example.spans is not None
            if hash(example.id) in ids:
                self.findings.notes.add(example.where, "an earlier row has the same id, so labels_file cannot name it")
            ids.add(hash(example.id))
        mode = self.settings.mode or ("check" if has_spans and self.kinds.keys() == {"answer"} else None)
        self.settings = self.settings.model_copy(update={"prompt_template": self.findings.template, "mode": mode})

    def __len__(self) -> int:
        return self.kinds.total()

    def __iter__(self) -> Iterator[Example]:
        return self._read(Findings())

    @property
    def samples(self) -> int:
        return len(self) + self.kinds["generate"] * (self.settings.n - 1)

    @property
    def has_questions(self) -> bool:
        return len(self) > self.kinds["text"]

    def understood(self, example: Example) -> tuple[str, ...]:
        """The references that will decide its label, as the grader reads them."""
        if example.is_labelled or not example.references:
            return ()
        return self.grader.understood(example.references, example.question)

    def taught(self, examples: Iterable[Example]) -> Iterator[Example]:
        """With `references_from`, that upstream's answer is the reference of each row that has none."""
        if not (name := self.settings.references_from):
            yield from examples
            return
        teacher, remaining = upstream(name, self._context.settings, field="references_from"), iter(examples)
        while part := list(islice(remaining, _TAUGHT_AT_ONCE)):
            lacking = [each for each in part if each.references is None and not each.is_labelled]
            prompts = [self.settings.render(each.question) for each in lacking]
            replies = teacher.ask_all(
                [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts],
                self.settings.receipts,
                temperature=0,
                max_tokens=max(self.settings.max_new_tokens, _TEACHERS_TOKENS),
            )
            given = {each.number: self._references(each, reply) for each, reply in zip(lacking, replies, strict=True)}
            yield from (replace(each, references=given.get(each.number, each.references)) for each in part)

    def _read(self, findings: Findings) -> Iterator[Example]:
        examples = read_examples(self.dataset, findings, self._check)
        return _made(list(examples), self.settings.seed) if self.settings.make_examples else examples

    def _references(self, example: Example, reply: Reply | None) -> list[str] | None:
        """None where the teacher did not answer: that does not show that the question has no answer."""
        whole = text = answer_of(reply.text) if reply else ""
        for stop in self.settings.stop:  # here, since at the upstream one would end its reasoning too
            text = text.partition(stop)[0]
        if not reply or not text.strip() or (reply.cut_off and text == whole) or declines(text):
            return None
        if choices := example.question.choices:
            return [choice] if (choice := picked(text, choices, "contains")) else None
        try:
            self.grader.understood([text.strip()], example.question)
        except InvalidInput:
            return None
        return [text.strip()]

    def _check(self, example: Example) -> None:
        if example.question.history and self.settings.chat is False:
            raise InvalidInput("a system prompt or a conversation needs chat; without it, use prompt_template")
        self.understood(example)


def _made(rows: list[Example], seed: int) -> Iterator[Example]:
    counts = Counter[int]()
    for made in made_answers([row.question for row in rows], seed):
        row = replace(rows[made.index], kind="answer", question=made.question, answer=made.answer, references=None)
        yield replace(row, id=f"{row.id}/{counts[made.index]}", label=0 if made.spans else 1, spans=made.spans)
        counts[made.index] += 1
