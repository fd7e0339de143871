import json
from dataclasses import replace
from typing import Any

from ...evaluation.page import render
from ...evaluation.pages import render_page
from ...evaluation.report import evaluate, quality, summary
from ...evaluation.token_report import add_tokens
from ...store.states import StateStore
from ...training.trainer import Trainer
from ...verifier.fit.dataset import LabelledStates
from ...verifier.fit.targets import Targets, train_probe
from ...verifier.fit.training import train
from ...verifier.verifier import Verifier
from ...verifier.versions import LIVE_FILES, Versions
from ..context import Context, JobResult, process_rank
from ..training_status import status_callback
from .probe_report import probe_report
from .settings import TrainVerifierSettings


def run(settings: TrainVerifierSettings, context: Context) -> JobResult:
    stores = [StateStore(path) for path in dict.fromkeys(settings.store)]
    if any(sample.target is not None for store in stores for sample in store):
        return _probe(settings, stores, context)
    data = LabelledStates(stores, settings.val_split, settings.test_split, settings.seed, settings.calibration_split)

    def prepare(trainer: Trainer) -> None:
        trainer.callbacks.append(status_callback(context))
        trainer.discard_checkpoints(keep_resumable=context.resume)

    config = settings.trainer_config(settings.folder(context.data_dir) / "checkpoints")
    trained = train(
        data, config, settings.budget, lambda done: context.progress(done, len(data.layers), "layers"), prepare
    )
    if process_rank():
        return JobResult([])
    assert trained.selection
    verifier = trained.verifier
    report = evaluate(data, replace(trained.selection, verifier=verifier), settings.seed)
    if trained.contest:
        add_tokens(report, data, verifier, trained.contest, settings.seed)
    report |= _about(settings)
    return _save(settings, context, replace(verifier, quality=quality(report)), report, render(report), summary(report))


def _probe(settings: TrainVerifierSettings, stores: list[StateStore], context: Context) -> JobResult:
    if process_rank():
        return JobResult([])
    data = Targets(stores, settings.val_split, settings.test_split, settings.seed)
    verifier, losses = train_probe(data, lambda done: context.progress(done, len(data.layers), "layers"))
    report = probe_report(data, verifier, data.states(verifier.layer)[data.test], settings.seed) | _about(settings)
    report["validation"] = {"layers": [{"layer": layer, "loss": loss} for layer, loss in losses.items()]}
    verifier = replace(verifier, quality={"verdict": report["verdict"], **report["test"]})
    short = {name: report[name] for name in ("verdict", "verifier", "test", "baselines")}
    return _save(settings, context, verifier, report, render_page("probe", report), short)


def _about(settings: TrainVerifierSettings) -> dict[str, Any]:
    return {"name": settings.name, "settings": settings.model_dump(mode="json", exclude={"store", "name", "overwrite"})}


def _save(
    settings: TrainVerifierSettings,
    context: Context,
    verifier: Verifier,
    report: dict[str, Any],
    page: str,
    short: dict[str, Any],
) -> JobResult:
    versions = Versions(settings.folder(context.data_dir))
    files = {"report.json": json.dumps(report, indent=1, allow_nan=False).encode(), "report.html": page.encode()}
    versions.promote(versions.add(verifier, files))
    return JobResult([versions.folder / name for name in LIVE_FILES], short)
