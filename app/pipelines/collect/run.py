from typing import Any

from ...client.stored import origin_of
from ...client.vectors import as_matrix
from ...store.states import StateStore
from ..context import Context, JobResult
from .defaults import for_the_model
from .filling import can_continue, fill
from .preview import preview
from .settings import CollectSettings
from .size import state_size
from .source import CollectedExamples
from .summary import summary
from .trial import try_first

REPORTED_SKIPS = 100


def run(settings: CollectSettings, context: Context) -> JobResult:
    examples = CollectedExamples(settings, context)
    context.warn(*examples.findings.notes.sentences())
    if settings.preview:
        counts = {"rows": len(examples), "samples": examples.samples}
        return JobResult([], counts | {"preview": preview(examples, context)} | _skips(examples, context))

    settings = examples.settings = for_the_model(examples.settings, context.predictor.info())
    # Before an old store is cleared, this shows that the model loads and has the layers.
    probe = context.predict(
        {"inputs": [[0]], "parameters": settings.parameters("embed") | {"return_prompt_state": True}}
    )
    origin = origin_of(probe)
    resume = context.resume and can_continue(examples, origin)
    layers = {layer % (origin.layer + 1) for layer in (*(settings.layers or ()), -1)}
    state_size(examples, context, len(layers), as_matrix(probe["prompt_hidden"]).shape[1])
    if settings.trial and not resume:
        try_first(examples, context)
    fill(examples, context, resume)
    return JobResult([settings.output], summary(StateStore(settings.output)) | _skips(examples, context))


def _skips(examples: CollectedExamples, context: Context) -> dict[str, Any]:
    if not (skipped := examples.findings.skipped):
        return {}
    first = [context.relative("{row}: {cause}".format(**each)) for each in skipped[:REPORTED_SKIPS]]
    context.warn(f"Rows skipped: {len(skipped):,}. The first is {first[0]}")
    return {"skipped": len(skipped), "skipped_rows": first}
