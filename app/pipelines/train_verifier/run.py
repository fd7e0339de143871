import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...answer.fitting import with_policy
from ...core.files import atomic_path
from ...evaluation.page import render
from ...evaluation.pages import render_page
from ...evaluation.report import evaluate, quality, summary
from ...evaluation.token_report import add_tokens
from ...store.states import StateStore
from ...training.trainer import Trainer
from ...verifier.fit.dataset import LabelledStates
from ...verifier.fit.running import with_running_head
from ...verifier.fit.selection import select
from ...verifier.fit.targets import Targets, train_probe
from ...verifier.fit.tokens import has_tokens
from ...verifier.verifier import WEIGHTS, Verifier
from ..context import Context, Result, process_rank
from ..training_status import status_callback
from .settings import TrainVerifierSettings


def run(settings: TrainVerifierSettings, context: Context) -> Result:
    folder = settings.folder(context.data_dir)
    stores = [StateStore(path) for path in dict.fromkeys(settings.store)]
    if any(sample.target is not None for store in stores for sample in store):
        return _probe(settings, stores, context)
    data = LabelledStates(stores, settings.val_split, settings.test_split, settings.seed, settings.calibration_split)

    def prepare(trainer: Trainer) -> None:
        trainer.callbacks.append(status_callback(context))
        if settings.overwrite or not context.resume:
            trainer.discard_checkpoints(keep_resumable=context.resume)

    config = settings.trainer_config(folder / "checkpoints")
    selection = select(
        data,
        config,
        on_layer=lambda done: context.progress(done, len(data.layers), "layers"),
        prepare=prepare,
    )
    verifier, contest = selection.verifier, None
    if has_tokens(data):
        verifier, contest = with_running_head(data, selection, config, prepare)
    if process_rank():
        return Result([])

    verifier = with_policy(verifier, data, settings.seed)
    report = evaluate(data, replace(selection, verifier=verifier), settings.seed)
    if contest:
        add_tokens(report, data, verifier, contest, settings.seed)
    elif any(store.manifest.every for store in stores):
        report["findings"].append("The stores do not keep the same tokens, so the verifier has no running head.")
    report |= _about(settings)
    return Result(_save(folder, replace(verifier, quality=quality(report)), report, render(report)), summary(report))


def _probe(settings: TrainVerifierSettings, stores: list[StateStore], context: Context) -> Result:
    if process_rank():
        return Result([])
    data = Targets(stores, settings.val_split, settings.test_split, settings.seed)
    verifier, report = train_probe(data, settings.seed, lambda done: context.progress(done, len(data.layers), "layers"))
    whole = report | _about(settings)
    outputs = _save(settings.folder(context.data_dir), verifier, whole, render_page("probe", whole))
    return Result(outputs, {name: report[name] for name in ("verdict", "verifier", "test", "baselines")})


def _about(settings: TrainVerifierSettings) -> dict[str, Any]:
    return {"name": settings.name, "settings": settings.model_dump(mode="json", exclude={"store", "name", "overwrite"})}


def _save(folder: Path, verifier: Verifier, report: dict[str, Any], page: str) -> list[Path]:
    """All are written before any is renamed, and the first, which is what a server reads, is renamed last."""
    contents = {
        folder / WEIGHTS: verifier.to_bytes(),
        folder / "report.json": json.dumps(report, indent=1, allow_nan=False).encode(),
        folder / "report.html": page.encode(),
    }
    with ExitStack() as renames:
        for path, content in contents.items():
            renames.enter_context(atomic_path(path)).write_bytes(content)
    return list(contents)
