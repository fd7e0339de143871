from dataclasses import replace
from pathlib import Path

from ...core.errors import InvalidInput, NotFound
from ...core.fingerprints import same_model
from ...evaluation.probe import ProbeReport, evaluate_probe
from ...evaluation.report import VerifierReport
from ...evaluation.training import evaluate
from ...review.certificates import Certificates
from ...review.desk import Desk
from ...store.states import StateStore
from ...training.trainer import Trainer
from ...verifier.fit.dataset import LabelledStates
from ...verifier.fit.deciding import recalibrated
from ...verifier.fit.targets import Targets, train_probe
from ...verifier.fit.training import train
from ...verifier.seen import Seen
from ...verifier.verifier import Verifier
from ...verifier.versions import FOLDER, LIVE_FILES, Verifiers, Versions
from ..context import Context, JobResult, process_rank
from ..training_status import status_callback
from .settings import TrainVerifierSettings


def run(settings: TrainVerifierSettings, context: Context) -> JobResult:
    stores = [StateStore(path) for path in dict.fromkeys(settings.store)]
    if settings.recalibrate:
        return _recalibrate(settings, stores, context)
    if any(sample.target is not None for store in stores for sample in store):
        return _probe(settings, stores, context)
    data = _labelled(settings, stores, context)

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


def _recalibrate(settings: TrainVerifierSettings, stores: list[StateStore], context: Context) -> JobResult:
    if process_rank():
        return JobResult([])
    live = settings.live(context.data_dir)
    data = _labelled(settings, stores, context, live.seen)
    verifier = recalibrated(live, data, settings.seed, settings.budget)
    return _save(settings, context, verifier, evaluate(settings.name, data, None, verifier, None, settings.seed))


def _labelled(
    settings: TrainVerifierSettings, stores: list[StateStore], context: Context, seen: Seen | None = None
) -> LabelledStates:
    data = LabelledStates(
        stores, settings.val_split, settings.test_split, settings.seed, settings.calibration_split, seen
    )
    if data.mode and (others := [store.path.name for at, store in enumerate(stores) if at not in data.own]):
        context.warn(f"The rows of {', '.join(others)} were not asked by the verifier's recipe, so they only train it.")
    return data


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
    obstacle = _obstacle(settings.name, verifier, context.data_dir)
    number = versions.add(replace(verifier, quality=report.quality()), files)
    summary = report.summary() | {"version": number, "live": not obstacle}
    if obstacle:
        summary["next_step"] = (
            f"Version {number} is not live, since {obstacle}. Review its answers or collect more, "
            f"or switch to it as it is: `lasttoken promote {settings.name} {number}`, or the console's Library."
        )
    else:
        versions.promote(number)
    return JobResult([(versions.path(number) if obstacle else versions.folder) / name for name in LIVE_FILES], summary)


def _obstacle(name: str, verifier: Verifier, data_dir: Path) -> str | None:
    """Why requests that the live version serves would be refused by this one."""
    try:
        live = Verifiers(data_dir / FOLDER).get(name)
    except (InvalidInput, NotFound):  # there is none, or it is damaged
        return None
    if not (levels := Desk(data_dir).levels_in_use(name)):
        return None
    if missing := Certificates(data_dir / FOLDER).missing(name, verifier, levels):
        return f"requests ask for the accuracy {', '.join(f'{level:g}' for level in missing)}, which it does not offer"
    if (live.mode, live.dtype) != (verifier.mode, verifier.dtype) or not same_model(
        live.fingerprint, verifier.fingerprint
    ):
        return "it is for another mode, model or precision than the requests that ask for an accuracy"
    if live.recipe and verifier.recipe and not verifier.recipe.takes_all_of(live.recipe):
        return "it takes other inputs than the requests that ask for an accuracy"
    return None
