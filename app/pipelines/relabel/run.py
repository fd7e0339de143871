from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ...data.tables import ReadingNotes
from ...store.edits import copy_store, replacing_store
from ...store.sample import Sample
from ...store.states import GREEDY, StateStore
from ..collect.summary import summary
from ..context import Context, JobResult
from .settings import RelabelSettings
from .sources import ByFile, ByGrading, LabelSource

_BATCH = 256


def run(settings: RelabelSettings, context: Context) -> JobResult:
    output, notes, counts = settings.output.resolve(), ReadingNotes(), Counter[str]()
    receipts = output.with_name(f".{output.name}.receipts")  # outside the staging folder, which a new run clears
    with replacing_store(output) as staging:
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
            copy_store(part, folder, relabelled(part), part.manifest.settings | source.settings)
        source.finish()
    receipts.unlink(missing_ok=True)
    context.progress(total, total, "samples")
    context.warn(*notes.sentences())
    changes = {name: counts[name] for name in ("changed", "changed_greedy")}
    return JobResult([settings.output], summary(StateStore(output)) | changes)
