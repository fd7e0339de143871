import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ...client.parts import join
from ...errors import Conflict, InvalidInput, TooLarge
from ...storage.state_writer import StoreWriter
from ...storage.states import GREEDY, PROMPT, Manifest, Origin, StateStore, holds_rows
from ...storage.vectors import as_matrix
from ..context import Context, Result
from .batches import in_batches, request, sample_count, samples_of
from .examples import Example, read_examples
from .settings import CollectSettings
from .size import Size

COMMIT_SECONDS = 1.0
_FREE_TO_CHANGE = {"input_file", "output", "overwrite", "concurrency"}


def run(settings: CollectSettings, context: Context) -> Result:
    total, with_prompt_state, generates = 0, False, False
    for example in read_examples(settings):  # a bad row fails now, not hours in
        total += sample_count(example, settings)
        with_prompt_state |= example.question is not None
        generates |= example.kind == "generate"
    # Before an old store is cleared, this shows that the model loads and has the layers.
    probe = context.predict(
        {"inputs": [[0]], "parameters": settings.parameters("embed") | {"return_prompt_state": True}}
    )
    origin = Origin.of(probe)
    resume = context.resume and _can_continue(settings, origin, with_prompt_state)
    layers = {layer % (origin.layer + 1) for layer in (*settings.layers, -1)}
    size = Size.of(settings, context, len(layers), as_matrix(probe["prompt_hidden"]).shape[1])
    size.state(settings, context, _bytes(settings.output))

    with ExitStack() as writers:
        main = _Store(settings, resume, writers)

        def fill(stores: Sequence[_Store], examples: Iterable[Example]) -> None:
            """Commits the stores in their order, so that a later one is never ahead of an earlier one."""
            asks = [(store.settings, store is not main) for store in stores]
            ask = partial(_ask_each, asks=asks, context=context, with_prompt_state=with_prompt_state)
            batches, committed = in_batches(examples, stores[0].settings), time.monotonic()
            try:
                for batch, replies in context.map_shards(ask, batches, settings.concurrency):
                    for store, reply in zip(stores, replies, strict=True):
                        store.add(batch, reply)
                    if time.monotonic() - committed > COMMIT_SECONDS:
                        _commit(stores)
                        committed = time.monotonic()
                    context.progress(main.writer.manifest.rows, total, "samples")
            except _RowRefused:
                _commit(stores)
                raise
            _commit(stores)

        context.progress(main.writer.manifest.rows, total, "samples")
        stores = [main]
        if generates and settings.sampling_temperature > 0:
            greedily = settings.greedily()
            greedy = _Store(greedily, resume and holds_rows(greedily.output), writers)
            if greedy.cursor.count < main.cursor.count:
                fill([greedy], islice(read_examples(settings), greedy.cursor.count, main.cursor.count))
            stores.append(greedy)
        fill(stores, islice(read_examples(settings), main.cursor.count, None))
        _commit(stores[::-1], complete=True)
    return Result([settings.output], _summary(StateStore(settings.output)))


class _RowRefused(InvalidInput):
    pass


class _Cursor:
    """The rows that are done. Those after them may be corrected, or added to, before a resume."""

    def __init__(self, settings: CollectSettings, manifest: Manifest) -> None:
        self.count, self._digest = 0, hashlib.sha256()
        self.advance(islice(read_examples(settings), manifest.cursor.get("examples", 0)))

    def advance(self, examples: Iterable[Example]) -> None:
        for example in examples:
            self.count += 1
            self._digest.update(example.content())

    def saved(self) -> dict[str, Any]:
        return {"examples": self.count, "sha256": self._digest.hexdigest()}


class _Store:
    """A store that is being filled, and how far into the file it has come."""

    def __init__(self, settings: CollectSettings, resume: bool, writers: ExitStack) -> None:
        self.settings = settings
        every = settings.every if settings.position == "all" else 0
        writer = StoreWriter(
            settings.output, _fixed(settings), resume=resume, store_dtype=settings.store_dtype, every=every
        )
        self.writer = writers.enter_context(writer)
        self.cursor = _Cursor(settings, self.writer.manifest)

    def add(self, batch: list[Example], reply: dict[str, Any] | None) -> None:
        if reply:
            self.writer.append(samples_of(batch, reply, self.settings), reply)
        self.cursor.advance(batch)


def _commit(stores: Sequence[_Store], complete: bool = False) -> None:
    for store in stores:
        store.writer.commit(store.cursor.saved(), complete=complete)


def _fixed(settings: CollectSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE)


def _ask_each(
    batch: list[Example], *, asks: list[tuple[CollectSettings, bool]], context: Context, with_prompt_state: bool
) -> tuple[list[Example], list[dict[str, Any] | None]]:
    """A reply for each store's settings, but none for a store that keeps only generated answers and has none here."""
    return batch, [
        None if only_generated and batch[0].kind != "generate" else _ask(batch, settings, context, with_prompt_state)
        for settings, only_generated in asks
    ]


def _ask(batch: list[Example], settings: CollectSettings, context: Context, with_prompt_state: bool) -> dict[str, Any]:
    try:
        return context.predict(request(batch, settings, with_prompt_state))
    except InvalidInput as error:
        if isinstance(error, TooLarge) and (middle := len(batch) // 2):
            return join([_ask(half, settings, context, with_prompt_state) for half in (batch[:middle], batch[middle:])])
        if len(batch) > 1:
            for example in batch:  # to find the row at fault
                _ask([example], settings, context, with_prompt_state)
        raise _RowRefused(f"{batch[0].where}: {error}") from None


def _can_continue(settings: CollectSettings, origin: Origin, with_prompt_state: bool) -> bool:
    if not holds_rows(settings.output):
        return False
    store = StateStore(settings.output)
    manifest, obstacle = store.manifest, store.origin.differs_from(origin)
    # A store made before a setting existed was made with its default.
    before = _fixed(CollectSettings(input_file=settings.input_file, output=settings.output)) | manifest.settings
    if changed := [name for name, value in _fixed(settings).items() if before[name] != value]:
        obstacle = f"it was made with another {', '.join(changed)}"
    elif _Cursor(settings, manifest).saved() != manifest.cursor or with_prompt_state != (PROMPT in manifest.files):
        obstacle = f"the rows it holds have changed in {settings.input_file}"
    if obstacle and not settings.overwrite:
        raise Conflict(f"{settings.output} cannot be resumed: {obstacle}. Set overwrite to start again")
    return not obstacle


def _bytes(store: Path) -> int:
    folders = filter(holds_rows, (store, store / GREEDY))
    return sum(extent.bytes for folder in folders for extent in Manifest.read(folder).files.values())


def _summary(store: StateStore) -> dict[str, Any]:
    labels, groups, tokens = Counter[int | None](), set(), 0
    for sample in store:
        labels[sample.label] += 1
        groups.add(sample.group)
        tokens += sample.n_tokens
    return {
        "samples": len(store),
        "groups": len(groups),
        "right": labels[1],
        "wrong": labels[0],
        "cut_off": labels[None],
        "tokens": tokens,
        "layers": store.layers,
        "model": store.origin.model,
        "dtype": store.origin.dtype,
    }
