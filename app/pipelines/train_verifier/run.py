import json
import shutil
from contextlib import ExitStack
from pathlib import Path

from ...errors import Conflict
from ...storage.files import atomic_path
from ...storage.states import StateStore
from ...training.verifier.dataset import LabelledStates
from ...training.verifier.page import render
from ...training.verifier.report import evaluate, summary
from ...training.verifier.scorer import WEIGHTS
from ...training.verifier.selection import Selection, select
from ..context import Context, Result, process_rank
from ..training_status import status_callback
from .settings import TrainVerifierSettings


def run(settings: TrainVerifierSettings, context: Context) -> Result:
    folder = settings.folder(context.data_dir)
    stores = [StateStore(path) for path in dict.fromkeys(settings.store)]
    data = LabelledStates(stores, settings.val_split, settings.test_split, settings.seed)
    try:
        selection = _select(data, settings, context, afresh=not context.resume)
    except Conflict:  # the checkpoints are another run's
        if not settings.overwrite:
            raise
        selection = _select(data, settings, context, afresh=True)
    if process_rank():
        return Result([])

    own_settings = settings.model_dump(mode="json", exclude={"store", "name", "overwrite"})
    report = evaluate(data, selection, settings.seed) | {"name": settings.name, "settings": own_settings}
    contents = {
        folder / WEIGHTS: selection.verifier.to_bytes(),
        folder / "report.json": json.dumps(report, indent=1, allow_nan=False).encode(),
        folder / "report.html": render(report).encode(),
    }
    _replace_together(contents)
    return Result(list(contents), summary(report))


def _select(data: LabelledStates, settings: TrainVerifierSettings, context: Context, afresh: bool) -> Selection:
    checkpoints = settings.folder(context.data_dir) / "checkpoints"
    if afresh and process_rank() == 0 and checkpoints.exists():
        shutil.rmtree(checkpoints)
    return select(
        data,
        settings.trainer_config(checkpoints),
        [status_callback(context)],
        lambda done: context.progress(done, len(data.layers), "layers"),
    )


def _replace_together(contents: dict[Path, bytes]) -> None:
    """All are written before any is renamed, and the first, which is what a server reads, is renamed last."""
    with ExitStack() as renames:
        for path, content in contents.items():
            renames.enter_context(atomic_path(path)).write_bytes(content)
