"""Asks for each example's answers, and appends them to the store and to the one of greedy answers inside it."""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any

from ...client.stored import states_of
from ...core.errors import Conflict, InvalidInput
from ...core.files import atomic_write
from ...data.examples import Example
from ...harnesses.options import REPORT, SAMPLES, holds_evaluation
from ...store.sample import Sample
from ...store.states import GREEDY, PROMPT, SKIPPED, TRAFFIC, Origin, StateStore, holds_rows
from ...store.writer import StoreWriter
from ..context import Context
from ..ownership.owners import remove
from .asking import Answered, Reply, RowRefused, ask
from .batches import in_batches, samples_of
from .settings import CollectSettings
from .source import CollectedExamples

COMMIT_SECONDS = 1.0
# How a file is read may change too: what counts is that the rows already done come out the same.
_FREE_TO_CHANGE = {"input_file", "output", "overwrite", "concurrency", "preview", "trial", "recipe_of"}
_FREE_TO_CHANGE |= {"encoding", "quoting", "choice_key", "skip_bad_rows", "limit"}


def fill(examples: CollectedExamples, context: Context, resume: bool) -> None:
    """Rows that the model refuses are added to the examples' `skipped`."""
    settings = examples.settings
    if holds_evaluation(settings.output):  # which is being replaced, and these describe its rows
        remove(settings.output / name for name in (REPORT, SAMPLES))
    with ExitStack() as writers:
        main = _Store(examples, settings, resume, writers)
        if examples.recordings:
            examples.recordings.keep_in(settings.output)

        def extend(stores: Sequence[_Store], rows: Iterable[Example]) -> None:
            """Commits the stores in their order, so that a later one is never ahead of an earlier one."""
            asks = [(store.settings, store is not main) for store in stores]
            asking = partial(ask, asks=asks, context=context, with_prompt_state=examples.has_questions)
            batches, committed = in_batches(examples.taught(rows), stores[0].settings), time.monotonic()
            try:
                for answered in chain.from_iterable(context.map_shards(asking, batches, settings.concurrency)):
                    for store, reply in zip(stores, answered.replies, strict=True):
                        store.add(answered, reply)
                    if time.monotonic() - committed > COMMIT_SECONDS:
                        _commit(stores)
                        committed = time.monotonic()
                    context.progress(main.writer.manifest.rows, examples.samples, "samples")
            except RowRefused:
                _commit(stores)
                raise
            _commit(stores)

        context.progress(main.writer.manifest.rows, examples.samples, "samples")
        stores = [main]
        if examples.kinds["generate"] and settings.sampling_temperature > 0:
            greedily = settings.greedily()
            id_ending = f"/{GREEDY}" if settings.n == 1 else ""  # a lone sample has its question's id already
            greedy = _Store(examples, greedily, resume and holds_rows(greedily.output), writers, id_ending)
            if greedy.done < main.done:
                extend([greedy], islice(examples, greedy.done, main.done))
            stores.append(greedy)
        extend(stores, islice(examples, main.done, None))
        examples.findings.skipped += main.refused
        if not main.writer.manifest.rows:
            raise InvalidInput("The model refused every row. {row}: {cause}".format(**main.refused[0]))
        _write_skipped(settings, examples.findings.skipped)
        _commit(stores[::-1], complete=True)
        (settings.output / TRAFFIC).unlink(missing_ok=True)
    settings.receipts.unlink(missing_ok=True)


def can_continue(examples: CollectedExamples, origin: Origin) -> bool:
    settings = examples.settings
    if not holds_rows(settings.output):
        return False
    store = StateStore(settings.output)
    manifest, obstacle = store.manifest, store.origin.differs_from(origin)
    # A store made before a setting existed was made with its default.
    now = _recorded(examples, settings)
    before = now | _fixed(CollectSettings(input_file=settings.output, output=settings.output)) | manifest.settings
    if changed := [name for name, value in now.items() if before[name] != value and name != "from_rows"]:
        obstacle = f"it was made with another {', '.join(changed)}"
    elif examples.has_questions != (PROMPT in manifest.files) or not _holds_the_first(store, examples):
        obstacle = f"the rows it holds have changed in {examples.dataset.source_name}"
    if obstacle and not settings.overwrite:
        raise Conflict(f"{settings.output} cannot be resumed: {obstacle}. Set overwrite to start again")
    return not obstacle


class _Store:
    """A store that is being filled, and how far into the dataset it has come."""

    def __init__(
        self,
        examples: CollectedExamples,
        settings: CollectSettings,
        resume: bool,
        writers: ExitStack,
        id_ending: str = "",
    ) -> None:
        self.settings, self._grader, self._id_ending = settings, examples.grader, id_ending
        every, recorded = settings.every if settings.position == "all" else 0, _recorded(examples, settings)
        writer = StoreWriter(settings.output, recorded, resume=resume, store_dtype=settings.store_dtype, every=every)
        self.writer = writers.enter_context(writer)
        writer.manifest.settings["from_rows"] = recorded["from_rows"]  # rows may have been added
        self.done: int = writer.manifest.cursor.get("examples", 0)
        self.refused: list[dict[str, str]] = list(writer.manifest.cursor.get("refused", []))

    def add(self, answered: Answered, reply: Reply | None) -> None:
        batch = answered.batch
        if reply:
            self.writer.append(samples_of(batch, reply, self.settings, self._grader, self._id_ending), states_of(reply))
        elif answered.refusal:
            self.refused.append({"row": _by_name(self.settings, batch[0].where), "cause": answered.refusal})
        self.done += len(batch)


def _commit(stores: Sequence[_Store], complete: bool = False) -> None:
    for store in stores:
        store.writer.commit({"examples": store.done, "refused": store.refused}, complete=complete)


def _fixed(settings: CollectSettings) -> dict[str, Any]:
    own = settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE)
    mode = "embed" if settings.mode == "check" else settings.mode  # it is embed, with other defaults
    return own | {"grading_function": settings.grading_function_name, "mode": mode}


def _recorded(examples: CollectedExamples, settings: CollectSettings) -> dict[str, Any]:
    return _fixed(settings) | examples.grader.record() | {"from_rows": sorted(examples.parts)}


def _holds_the_first(store: StateStore, examples: CollectedExamples) -> bool:
    """Whether the rows that are done are still the dataset's first. Later ones may be corrected, or added."""
    cursor, samples, seen = store.manifest.cursor, iter(store), 0
    refused = len(cursor.get("refused", []))
    following = next(samples, None)
    for example in islice(examples, cursor.get("examples", 0)):
        seen += 1
        if following and _is_of(following, example):
            following = next(islice(samples, examples.settings.samples_for(example) - 1, None), None)
        else:
            refused -= 1
    return seen == cursor.get("examples") and following is None and not refused


def _is_of(sample: Sample, example: Example) -> bool:
    """As far as the sample says: a store of version 1 has no references, and one of version 2 no conversations."""
    asked, question = sample.asked, example.question
    was_unjudged = sample.standing == "unlabelled" and sample.label_source is None and sample.references is None
    return (
        sample.item == example.id
        and (asked.text == question.text if sample.prompt_digest else asked.key == question.key)
        and example.group in (sample.group, question.likeness)  # the default differs between versions
        and not (was_unjudged and (example.is_labelled or example.references is not None))
        and example.answer in (None, sample.text)
        and (None in (sample.references, example.references) or sample.references == example.references)
        and (sample.label_source != "dataset" or (sample.label, sample.target) == (example.label, example.target))
    )


def _write_skipped(settings: CollectSettings, skipped: list[dict[str, str]]) -> None:
    (settings.output / SKIPPED).unlink(missing_ok=True)
    if skipped:
        with atomic_write(settings.output / SKIPPED) as file:
            file.writelines(
                json.dumps(each | {"row": _by_name(settings, each["row"])}).encode() + b"\n" for each in skipped
            )


def _by_name(settings: CollectSettings, where: str) -> str:
    """A store does not say where on which machine its dataset lay."""
    return where.removeprefix(f"{settings.input_file.parent}/") if settings.input_file else where
