from dataclasses import replace

from ...evaluation.probe import ProbeReport, evaluate_probe
from ...evaluation.report import VerifierReport
from ...evaluation.training import evaluate
from ...store.states import StateStore
from ...training.trainer import Trainer
from ...verifier.fit.dataset import LabelledStates
from ...verifier.fit.targets import Targets, train_probe
from ...verifier.fit.training import train
from ...verifier.verifier import Verifier
from ...verifier.versions import LIVE_FILES, Versions
from ..context import Context, JobResult, process_rank
from ..training_status import status_callback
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
    report = evaluate(settings.name, data, trained.selection, trained.verifier, trained.contest, settings.seed)
    return _save(settings, context, trained.verifier, report)


def _probe(settings: TrainVerifierSettings, stores: list[StateStore], context: Context) -> JobResult:
    if process_rank():
        return JobResult([])
    data = Targets(stores, settings.val_split, settings.test_split, settings.seed)
    verifier, losses = train_probe(data, lambda done: context.progress(done, len(data.layers), "layers"))
    return _save(settings, context, verifier, evaluate_probe(settings.name, data, verifier, losses, settings.seed))


def _save(
    settings: TrainVerifierSettings, context: Context, verifier: Verifier, report: VerifierReport | ProbeReport
) -> JobResult:
    versions = Versions(settings.folder(context.data_dir))
    files = report.files(settings.model_dump(mode="json", exclude={"store", "name", "overwrite"}))
    versions.promote(versions.add(replace(verifier, quality=report.quality()), files))
    return JobResult([versions.folder / name for name in LIVE_FILES], report.summary())
