"""A few rows from all over the dataset, before hours are spent on a store that could teach nothing."""

import random
from collections import Counter
from functools import partial
from itertools import chain

from ...core.errors import InvalidInput
from ..context import Context
from .asking import ask
from .batches import in_batches, samples_of
from .source import CollectedExamples
from .summary import count, troubles

_FEWEST_ROWS = 50  # below this the job is its own trial
_ROUNDS = (16, 32, 48)  # of rows; each is run only while all that came before looks hopeless
_NEARLY_ALL = 0.9


def try_first(examples: CollectedExamples, context: Context) -> None:
    if len(examples) < _FEWEST_ROWS:
        return
    settings = examples.settings
    few = {"n": min(settings.n, 2), "temperature": settings.sampling_temperature, "skip_bad_rows": True}
    settings = settings.model_copy(update=few)
    order = random.Random(settings.seed).sample(range(len(examples)), min(len(examples), sum(_ROUNDS)))
    rank = {place: at for at, place in enumerate(order)}
    chosen = {rank[place]: example for place, example in enumerate(examples) if place in rank}
    asking = partial(ask, asks=[(settings, False)], context=context, with_prompt_state=False)
    counts, tried, shown = Counter[str](), 0, ""
    for size in _ROUNDS:
        rows = sorted((chosen[at] for at in range(tried, tried + size) if at in chosen), key=lambda each: each.kind)
        tried += len(rows)
        batches = in_batches(examples.taught(rows), settings)
        for answered in chain.from_iterable(context.map_shards(asking, batches, settings.concurrency)):
            if reply := answered.replies[0]:
                samples = samples_of(answered.batch, reply, settings, examples.grader)
                counts += count(samples)
                if not shown and (first := samples[0]).generated:
                    expected = f", and the references are {first.references!r:.120}" if first.references else ""
                    shown = f" To {first.question!r:.120} the model said {first.text!r:.200}{expected}."
        if not (found := troubles(counts, settings.model_dump(), _NEARLY_ALL)):
            return
        if counts["cut_off"] == counts["samples"]:
            break
    raise InvalidInput(f"Stopped after a trial of {tried} rows. {found[0]}{shown} To collect anyway, turn off trial")
