import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...client.stored import origin_of, states_of
from ...client.vectors import as_matrix
from ...core.errors import Conflict, InvalidInput
from ...core.files import atomic_write
from ...data.examples import Example, Findings, read_examples
from ...store.states import GREEDY, PROMPT, SKIPPED, Manifest, Origin, StateStore, holds_rows
from ...store.writer import StoreWriter
from ..context import Context, Result
from .asking import Answered, Reply, RowRefused, ask
from .batches import in_batches, sample_count, samples_of
from .preview import PREVIEWED_ROWS, preview
from .settings import CollectSettings
from .size import Size
from .summary import summary

COMMIT_SECONDS = 1.0
REPORTED_SKIPS = 100
# How a file is read may change too: what counts is that the rows already done come out the same.
_FREE_TO_CHANGE = {"input_file", "output", "overwrite", "concurrency", "preview"}
_FREE_TO_CHANGE |= {"encoding", "quoting", "choice_key", "skip_bad_rows", "limit"}


@dataclass
class _Survey:
    """The whole dataset is read first, so that a bad row fails now and not hours in."""

    findings: Findings
    rows: int = 0
    samples: int = 0
    has_questions: bool = False
    generates: bool = False
    from_rows: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, settings: CollectSettings) -> "_Survey":
        survey, ids = cls(Findings()), set()
        for example in read_examples(settings, survey.findings):
            survey.rows += 1
            survey.samples += sample_count(example, settings)
            survey.has_questions |= example.question is not None
            survey.generates |= example.kind == "generate"
            survey.from_rows.update(example.from_row)
            if hash(example.id) in ids:
                survey.findings.notes.add(
                    example.where, "an earlier row has the same id, so labels_file cannot name it"
                )
            ids.add(hash(example.id))
        return survey


def run(settings: CollectSettings, context: Context) -> Result:
    survey = _Survey.of(settings)
    context.warn(*survey.findings.notes.sentences())
    skipped = survey.findings.skipped
    if settings.preview:
        shown = preview(list(islice(read_examples(settings), PREVIEWED_ROWS)), settings, context)
        counts = {"rows": survey.rows, "samples": survey.samples}
        return Result([], counts | {"preview": shown} | _skips(skipped, context))
    _fill_store(settings, context, survey)
    return Result([settings.output], summary(StateStore(settings.output)) | _skips(skipped, context))


def _fill_store(settings: CollectSettings, context: Context, survey: _Survey) -> None:
    total, with_prompt_state = survey.samples, survey.has_questions
    # Before an old store is cleared, this shows that the model loads and has the layers.
    probe = context.predict(
        {"inputs": [[0]], "parameters": settings.parameters("embed") | {"return_prompt_state": True}}
    )
    origin = origin_of(probe)
    resume = context.resume and _can_continue(settings, origin, with_prompt_state)
    layers = {layer % (origin.layer + 1) for layer in (*settings.layers, -1)}
    size = Size.of(settings, context, len(layers), as_matrix(probe["prompt_hidden"]).shape[1])
    size.state(settings, context, _bytes(settings.output))

    with ExitStack() as writers:
        main = _Store(settings, resume, writers)
        main.writer.manifest.settings["from_rows"] = sorted(survey.from_rows)

        def fill(stores: Sequence[_Store], examples: Iterable[Example]) -> None:
            """Commits the stores in their order, so that a later one is never ahead of an earlier one."""
            asks = [(store.settings, store is not main) for store in stores]
            asking = partial(ask, asks=asks, context=context, with_prompt_state=with_prompt_state)
            batches, committed = in_batches(examples, stores[0].settings), time.monotonic()
            try:
                for answered in chain.from_iterable(context.map_shards(asking, batches, settings.concurrency)):
                    for store, reply in zip(stores, answered.replies, strict=True):
                        store.add(answered, reply)
                    if time.monotonic() - committed > COMMIT_SECONDS:
                        _commit(stores)
                        committed = time.monotonic()
                    context.progress(main.writer.manifest.rows, total, "samples")
            except RowRefused:
                _commit(stores)
                raise
            _commit(stores)

        context.progress(main.writer.manifest.rows, total, "samples")
        stores = [main]
        if survey.generates and settings.sampling_temperature > 0:
            greedily = settings.greedily()
            id_ending = f"/{GREEDY}" if settings.n == 1 else ""  # a lone sample has its question's id already
            greedy = _Store(greedily, resume and holds_rows(greedily.output), writers, id_ending)
            if greedy.cursor.count < main.cursor.count:
                fill([greedy], islice(read_examples(settings), greedy.cursor.count, main.cursor.count))
            stores.append(greedy)
        fill(stores, islice(read_examples(settings), main.cursor.count, None))
        survey.findings.skipped += main.cursor.refused
        if not main.writer.manifest.rows:
            raise InvalidInput("The model refused every row. {row}: {cause}".format(**main.cursor.refused[0]))
        _write_skipped(settings, survey.findings.skipped)
        _commit(stores[::-1], complete=True)


class _Cursor:
    """The rows that are done. Those after them may be corrected, or added to, before a resume."""

    def __init__(self, settings: CollectSettings, manifest: Manifest) -> None:
        self.count, self._digest = 0, hashlib.sha256()
        self.refused: list[dict[str, str]] = list(manifest.cursor.get("refused", []))
        self.advance(islice(read_examples(settings), manifest.cursor.get("examples", 0)))

    def advance(self, examples: Iterable[Example]) -> None:
        for example in examples:
            self.count += 1
            self._digest.update(example.content())

    def saved(self) -> dict[str, Any]:
        return {"examples": self.count, "sha256": self._digest.hexdigest()} | (
            {"refused": self.refused} if self.refused else {}
        )


class _Store:
    """A store that is being filled, and how far into the file it has come."""

    def __init__(self, settings: CollectSettings, resume: bool, writers: ExitStack, id_ending: str = "") -> None:
        self.settings, self._id_ending = settings, id_ending
        every = settings.every if settings.position == "all" else 0
        writer = StoreWriter(
            settings.output, _fixed(settings), resume=resume, store_dtype=settings.store_dtype, every=every
        )
        self.writer = writers.enter_context(writer)
        self.cursor = _Cursor(settings, self.writer.manifest)

    def add(self, answered: Answered, reply: Reply | None) -> None:
        batch = answered.batch
        if reply:
            self.writer.append(samples_of(batch, reply, self.settings, self._id_ending), states_of(reply))
        elif answered.refusal:
            self.cursor.refused.append({"row": _by_name(self.settings, batch[0].where), "cause": answered.refusal})
        self.cursor.advance(batch)


def _commit(stores: Sequence[_Store], complete: bool = False) -> None:
    for store in stores:
        store.writer.commit(store.cursor.saved(), complete=complete)


def _fixed(settings: CollectSettings) -> dict[str, Any]:
    own = settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE)
    return own | {"grading_function": settings.grading_function_name}


def _can_continue(settings: CollectSettings, origin: Origin, with_prompt_state: bool) -> bool:
    if not holds_rows(settings.output):
        return False
    store = StateStore(settings.output)
    manifest, obstacle = store.manifest, store.origin.differs_from(origin)
    # A store made before a setting existed was made with its default.
    before = _fixed(CollectSettings(input_file=settings.output, output=settings.output)) | manifest.settings
    if changed := [name for name, value in _fixed(settings).items() if before[name] != value]:
        obstacle = f"it was made with another {', '.join(changed)}"
    elif _Cursor(settings, manifest).saved() != manifest.cursor or with_prompt_state != (PROMPT in manifest.files):
        obstacle = f"the rows it holds have changed in {settings.source_name}"
    if obstacle and not settings.overwrite:
        raise Conflict(f"{settings.output} cannot be resumed: {obstacle}. Set overwrite to start again")
    return not obstacle


def _bytes(store: Path) -> int:
    folders = filter(holds_rows, (store, store / GREEDY))
    return sum(extent.bytes for folder in folders for extent in Manifest.read(folder).files.values())


def _skips(skipped: list[dict[str, str]], context: Context) -> dict[str, Any]:
    if not skipped:
        return {}
    first = [context.relative("{row}: {cause}".format(**each)) for each in skipped[:REPORTED_SKIPS]]
    context.warn(f"Rows skipped: {len(skipped):,}. The first is {first[0]}")
    return {"skipped": len(skipped), "skipped_rows": first}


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
