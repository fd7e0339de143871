from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ...core.files import locked_folder
from ...data.tables import Notes
from ...store.edits import copy_store, replacing_store
from ...store.states import GREEDY, Sample, StateStore
from ..collect.summary import summary
from ..context import Context, Result
from .judges import ByFile, ByGrading, Judge
from .settings import RelabelSettings

_PROGRESS_EVERY = 1024


def run(settings: RelabelSettings, context: Context) -> Result:
    output, notes, counts = settings.output.resolve(), Notes(), Counter[str]()
    with replacing_store(output) as staging, _reading(settings):
        store = StateStore(settings.store)
        greedy = store.greedy
        total = len(store) + (len(greedy) if greedy else 0)
        judge: Judge = (ByFile if settings.labels_file else ByGrading)(settings, store, notes)

        def change(sample: Sample, is_greedy: bool) -> Sample:
            if counts["done"] % _PROGRESS_EVERY == 0:
                context.progress(counts["done"], total, "samples")
            changed = sample.model_copy(update=judge(sample, is_greedy))
            counts["done"] += 1
            counts["changed"] += not is_greedy and (changed.label, changed.target) != (sample.label, sample.target)
            return changed

        for part, folder in [(store, staging), *([(greedy, staging / GREEDY)] if greedy else [])]:
            own = partial(change, is_greedy=part is not store)
            copy_store(part, folder, own, part.manifest.settings | judge.settings)
        judge.finish()
    context.progress(total, total, "samples")
    context.warn(*notes.sentences())
    return Result([settings.output], summary(StateStore(output)) | {"changed": counts["changed"]})


def _reading(settings: RelabelSettings) -> AbstractContextManager[None]:
    """In place, the lock on the output covers the store."""
    is_in_place = settings.output.resolve() == settings.store.resolve()
    return nullcontext() if is_in_place else locked_folder(settings.store, to_read=True)
