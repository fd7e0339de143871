import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ...storage.files import atomic_path
from ...storage.states import StateStore
from ...training.trainer import Trainer
from ...training.verifier.dataset import LabelledStates
from ...training.verifier.page import render
from ...training.verifier.policies import with_policy
from ...training.verifier.report import evaluate, quality, summary
from ...training.verifier.selection import select
from ...verifiers.verifier import WEIGHTS
from ..context import Context, Result, process_rank
from ..training_status import status_callback
from .settings import TrainVerifierSettings


def run(settings: TrainVerifierSettings, context: Context) -> Result:
    folder = settings.folder(context.data_dir)
    stores = [StateStore(path) for path in dict.fromkeys(settings.store)]
    data = LabelledStates(stores, settings.val_split, settings.test_split, settings.seed, settings.calibration_split)

    def prepare(trainer: Trainer) -> None:
        trainer.callbacks.append(status_callback(context))
        if settings.overwrite or not context.resume:
            trainer.discard_checkpoints(keep_resumable=context.resume)

    selection = select(
        data,
        settings.trainer_config(folder / "checkpoints"),
        on_layer=lambda done: context.progress(done, len(data.layers), "layers"),
        prepare=prepare,
    )
    if process_rank():
        return Result([])

    own_settings = settings.model_dump(mode="json", exclude={"store", "name", "overwrite"})
    verifier = with_policy(selection.verifier, data, settings.seed)
    report = evaluate(data, replace(selection, verifier=verifier), settings.seed)
    report |= {"name": settings.name, "settings": own_settings}
    contents = {
        folder / WEIGHTS: replace(verifier, quality=quality(report)).to_bytes(),
        folder / "report.json": json.dumps(report, indent=1, allow_nan=False).encode(),
        folder / "report.html": render(report).encode(),
    }
    _replace_together(contents)
    return Result(list(contents), summary(report))


def _replace_together(contents: dict[Path, bytes]) -> None:
    """All are written before any is renamed, and the first, which is what a server reads, is renamed last."""
    with ExitStack() as renames:
        for path, content in contents.items():
            renames.enter_context(atomic_path(path)).write_bytes(content)
