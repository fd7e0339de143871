from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

from ...core.files import locked_folder
from ...data.tables import Notes
from ...store.edits import copy_store, replacing_store
from ...store.sample import Sample
from ...store.states import GREEDY, StateStore
from ..collect.summary import summary
from ..context import Context, Result
from .settings import RelabelSettings
from .sources import ByFile, ByGrading, LabelSource

_BATCH = 256


def run(settings: RelabelSettings, context: Context) -> Result:
    output, notes, counts = settings.output.resolve(), Notes(), Counter[str]()
    receipts = output.with_name(f".{output.name}.receipts")  # outside the staging folder, which a new run clears
    with replacing_store(output) as staging, _reading(settings):
        store = StateStore(settings.store)
        greedy = store.greedy
        total = len(store) + (len(greedy) if greedy else 0)
        source: LabelSource = (
            ByFile(settings, store, notes)
            if settings.labels_file
            else ByGrading(settings, store, notes, settings.grader(context.settings, receipts))
        )

        def relabelled(part: StateStore) -> Iterator[Sample]:
            samples, changed = iter(part), "changed" if part is store else "changed_greedy"
            while batch := list(islice(samples, _BATCH)):
                context.progress(counts["done"], total, "samples")
                before = [(each.label, each.target) for each in batch]
                source.relabel(batch, is_greedy=part is not store)
                counts[changed] += sum(old != (new.label, new.target) for old, new in zip(before, batch, strict=True))
                counts["done"] += len(batch)
                yield from batch

        for part, folder in [(store, staging), *([(greedy, staging / GREEDY)] if greedy else [])]:
            rows = relabelled(part)
            copy_store(part, folder, lambda _, rows=rows: next(rows), part.manifest.settings | source.settings)
        source.finish()
    receipts.unlink(missing_ok=True)
    context.progress(total, total, "samples")
    context.warn(*notes.sentences())
    changes = {name: counts[name] for name in ("changed", "changed_greedy")}
    return Result([settings.output], summary(StateStore(output)) | changes)


def _reading(settings: RelabelSettings) -> AbstractContextManager[None]:
    """In place, the lock on the output covers the store."""
    is_in_place = settings.output.resolve() == settings.store.resolve()
    return nullcontext() if is_in_place else locked_folder(settings.store, to_read=True)
