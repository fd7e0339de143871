import hashlib
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from ...errors import Conflict, InvalidInput
from ...storage.files import MANIFEST
from ...storage.state_writer import StoreWriter
from ...storage.states import PROMPT, Manifest, Origin, StateStore
from ..context import Context, Result
from .batches import in_batches, request, sample_count, samples_of
from .examples import Example, read_examples
from .settings import CollectSettings

COMMIT_SECONDS = 1.0
_FREE_TO_CHANGE = {"input_file", "output", "overwrite", "concurrency"}


def run(settings: CollectSettings, context: Context) -> Result:
    total, with_prompt_state = 0, False
    for example in read_examples(settings):  # a bad row fails now, not hours in
        total += sample_count(example, settings)
        with_prompt_state |= example.question is not None
    # Before an old store is cleared, this shows that the model loads and has the layers.
    origin = Origin.model_validate(context.predict({"inputs": [[0]], "parameters": settings.parameters("embed")}))
    recipe = settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE)
    resume = context.resume and _can_continue(settings, recipe, origin, with_prompt_state)

    with StoreWriter(settings.output, recipe, resume=resume) as writer:
        cursor = _Cursor()
        examples = read_examples(settings)
        cursor.advance(islice(examples, writer.manifest.cursor.get("examples", 0)))
        context.progress(writer.manifest.rows, total, "samples")
        ask = partial(_ask, settings=settings, context=context, with_prompt_state=with_prompt_state)
        committed = time.monotonic()
        try:
            for batch, reply in context.map_shards(ask, in_batches(examples, settings), settings.concurrency):
                writer.append(samples_of(batch, reply, settings), reply)
                cursor.advance(batch)
                if time.monotonic() - committed > COMMIT_SECONDS:
                    writer.commit(cursor.saved())
                    committed = time.monotonic()
                context.progress(writer.manifest.rows, total, "samples")
        except _RowRefused:
            writer.commit(cursor.saved())
            raise
        writer.commit(cursor.saved(), complete=True)
    return Result([settings.output], _summary(StateStore(settings.output)))


class _RowRefused(InvalidInput):
    pass


class _Cursor:
    """The rows that are done. Those after them may be corrected, or added to, before a resume."""

    def __init__(self) -> None:
        self._count, self._digest = 0, hashlib.sha256()

    def advance(self, examples: Iterable[Example]) -> None:
        for example in examples:
            self._count += 1
            self._digest.update(example.content())

    def saved(self) -> dict[str, Any]:
        return {"examples": self._count, "sha256": self._digest.hexdigest()}


def _ask(
    batch: list[Example], *, settings: CollectSettings, context: Context, with_prompt_state: bool
) -> tuple[list[Example], dict[str, Any]]:
    try:
        return batch, context.predict(request(batch, settings, with_prompt_state))
    except InvalidInput as error:
        if len(batch) > 1:
            for example in batch:  # to find the row at fault
                _ask([example], settings=settings, context=context, with_prompt_state=with_prompt_state)
        raise _RowRefused(f"{batch[0].where}: {error}") from None


def _can_continue(settings: CollectSettings, recipe: dict[str, Any], origin: Origin, with_prompt_state: bool) -> bool:
    if not (settings.output / MANIFEST).exists():
        return False
    manifest = Manifest.read(settings.output)
    if manifest.origin is None:
        return False
    cursor = _Cursor()
    cursor.advance(islice(read_examples(settings), manifest.cursor.get("examples", 0)))
    obstacle = manifest.origin.differs_from(origin)
    if changed := [name for name, value in recipe.items() if manifest.settings.get(name) != value]:
        obstacle = f"it was made with another {', '.join(changed)}"
    elif cursor.saved() != manifest.cursor or with_prompt_state != (PROMPT in manifest.files):
        obstacle = f"the rows it holds have changed in {settings.input_file}"
    if obstacle and not settings.overwrite:
        raise Conflict(f"{settings.output} cannot be resumed: {obstacle}. Set overwrite to start again")
    return not obstacle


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
