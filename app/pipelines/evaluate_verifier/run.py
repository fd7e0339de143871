import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import InvalidInput
from ...core.files import atomic_path, locked_folder
from ...evaluation.comparison import Comparison, column_values
from ...evaluation.metrics import Array
from ...evaluation.pages import render_page
from ...store.states import StateStore
from ...verifier.recipe import Recipe
from ...verifier.verifier import FOLDER, Verifier
from ..context import Context, Result
from .settings import PAGE, REPORT, SCORES, EvaluateVerifierSettings

FORMAT, VERSION = "lasttoken verifier evaluation", 1
_SHAPE_THE_PROMPT = ("prompt_template", "system_prompt", "chat", "stop")


def run(settings: EvaluateVerifierSettings, context: Context) -> Result:
    verifiers, steps = settings.load_verifiers(context.data_dir), len(settings.verifiers) + 1 + len(settings.by)
    scores, unfamiliar = {}, {}
    with locked_folder(settings.store, to_read=True):
        store = StateStore(settings.store)
        columns = {name: column_values(store.samples, name) for name in settings.by}
        for done, (name, verifier) in enumerate(verifiers.items()):
            context.progress(done, steps, "steps")
            scores[name], unfamiliar[name] = _scores(verifier, store), verifier.unfamiliar(store)
            context.warn(*_cautions(name, verifier, store, context.data_dir))

    comparison = Comparison(store.samples, scores, settings.seed)
    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "store": context.relative(settings.store)}
    report |= comparison.overall(unfamiliar) | {"by": {}}
    for done, (name, values) in enumerate(columns.items(), len(verifiers) + 1):
        context.progress(done, steps, "steps")
        report["by"][name] = comparison.by(values)
    report |= {"worst": comparison.worst(settings.worst), "warnings": context.warnings}

    folder = settings.folder(context.data_dir)
    with ExitStack() as renames:  # all are written before any is renamed
        paths = {name: renames.enter_context(atomic_path(folder / name)) for name in (REPORT, PAGE, SCORES)}
        paths[REPORT].write_text(json.dumps(report, indent=1, allow_nan=False))
        paths[PAGE].write_text(render_page("evaluation", report), encoding="utf-8")
        with paths[SCORES].open("w") as file:
            file.writelines(f"{json.dumps(comparison.row(row))}\n" for row in range(len(store)))
    context.progress(steps, steps, "steps")
    brief = {key: value for key, value in report.items() if key not in ("format", "version", "worst", "warnings")}
    return Result(settings.output_paths(context.data_dir), brief)


def _scores(verifier: Verifier, store: StateStore) -> Array:
    layers = {verifier.layer, *(verifier.running.layers if verifier.running else ())}.intersection(store.layers)
    for layer, tokens in product(layers, {False, bool(verifier.running and store.manifest.every)}):
        store.verify(store.file(layer, tokens=tokens))
    scores = verifier.score(store)
    if len(bad := [row for row in np.flatnonzero(~np.isfinite(scores)) if not store.samples[row].hit_cap]):
        raise InvalidInput(f"{store.path} has non-finite states in {len(bad)} rows, first in row {bad[0]}")
    return scores


def _cautions(name: str, verifier: Verifier, store: StateStore, data_dir: Path) -> Iterator[str]:
    if verifier.dtype != store.origin.dtype:
        yield f"{name} was trained on {verifier.dtype} states, and these are {store.origin.dtype}"
    ours, theirs = Recipe.among(store.manifest.settings), verifier.recipe
    if other := [key for key in _SHAPE_THE_PROMPT if ours and theirs and getattr(ours, key) != getattr(theirs, key)]:
        yield f"{name} was trained with another {', '.join(other)} than this store's"
    with suppress(OSError, ValueError, KeyError, TypeError):  # a verifier need not have its report
        data = json.loads((data_dir / FOLDER / name / "report.json").read_bytes())["data"]
        if store.path.name in [each["name"] for each in data["stores"]]:
            yield f"{name} was trained on a store of this name. If it is this one, the figures flatter it"
