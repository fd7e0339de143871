"""The kinds of job. A kind's route, command and Python function all follow from its line at the end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..api.schemas import describe, parse
from ..core.errors import Conflict, InvalidInput
from ..core.escapes import escape_hint
from ..core.files import explaining_disk_errors, nearest_existing
from ..core.settings import Settings
from ..core.system import prepare_threads, require_posix
from .collect.settings import CollectSettings
from .context import Context, Result, Watcher, process_rank
from .embed_books.settings import EmbedBooksSettings
from .evaluate_verifier.settings import EvaluateVerifierSettings
from .job_settings import JobSettings
from .paths import Paths
from .relabel.settings import RelabelSettings
from .tokenize.settings import TokenizeSettings
from .train_inverter.settings import TrainInverterSettings
from .train_verifier.settings import TrainVerifierSettings

LOADING_SETTINGS = ("model", "revision", "adapter", "dtype", "quantize", "device", "runner", "threads", "kv_cache_mb")
MODEL_SETTINGS = (*LOADING_SETTINGS, "api_key")


@dataclass(frozen=True)
class Kind:
    """The package named after it holds `settings.py`, and `run.py` with `run(settings, context) -> Result`."""

    name: str
    settings: type[JobSettings]
    summary: str
    predicts: bool = False
    """It calls `context.predict`, so a local run takes `url`, or the settings of a model to load."""
    distributed: bool = False
    """Under `accelerate launch` every process runs it; otherwise only the first does."""
    spreads: bool = False
    """With a `ray_address`, its shards are Ray tasks."""

    @property
    def operator_settings(self) -> tuple[str, ...]:
        """The fields of `Settings` that a local run takes; under a server they are the server's."""
        cluster = ("ray_address",) if self.spreads else ()
        return ("data_dir", "trust_remote_code", *(MODEL_SETTINGS if self.predicts else ()), *cluster)

    def parse(self, values: Any, paths: Paths) -> JobSettings:
        try:
            return self.settings.model_validate(values, context=paths)
        except ValidationError as error:
            raise InvalidInput(describe(error.errors())) from None

    def check(self, settings: JobSettings, context: Context) -> None:
        with explaining_disk_errors():
            for path in settings.output_paths(context.data_dir):
                if not (folder := nearest_existing(path.parent)).is_dir():
                    raise InvalidInput(f"{path} cannot be written, because {folder} is a file")
                if _holds_something(path) and not (settings.overwrite or context.resume):
                    raise Conflict(f"{path} exists already: set overwrite to replace it, or resume its job")
            settings.check(context)

    def run(self, settings: JobSettings, context: Context) -> Result:
        prepare_threads(context.settings.threads)
        if self.spreads:
            context.spread(predicts=self.predicts)
        context.warn(*_unread_escapes(settings))
        with explaining_disk_errors():
            result = import_module(f".{self.name.replace('-', '_')}.run", __package__).run(settings, context)
        return replace(result, report=result.report | {"warnings": context.warnings}) if context.warnings else result

    def __call__(
        self, *, url: str | None = None, resume: bool = False, watcher: Watcher | None = None, **values: Any
    ) -> Result:
        """Runs the job in this process, with its settings as keywords."""
        require_posix(self.name)
        is_first = process_rank() == 0
        if not (is_first or self.distributed):
            return Result([])
        operator = {name: values.pop(name) for name in self.operator_settings if name in values}
        if url and (unused := [name for name in LOADING_SETTINGS if name in operator]):
            raise InvalidInput(f"With url the server's own model is used, so {unused[0]} cannot be set")
        if self.predicts and operator.get("ray_address") and not url:
            raise InvalidInput("ray_address needs url: the tasks ask a server, whose replicas hold the model")
        settings = self.parse(values, Paths())
        with Context(parse(Settings, operator), url=url, resume=resume, watcher=watcher) as context:
            if is_first:
                self.check(settings, context)
            return self.run(settings, context)


def _unread_escapes(settings: JobSettings) -> Iterator[str]:
    for name, value in settings:
        texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        if hint := escape_hint(name, texts):
            yield hint


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


tokenize = Kind("tokenize", TokenizeSettings, "Cut a text corpus into overlapping training windows.", spreads=True)
collect = Kind("collect", CollectSettings, "Store a dataset's answers, labels and states.", predicts=True, spreads=True)
relabel = Kind("relabel", RelabelSettings, "Give a store other labels, from a file or a grading, with no model.")
train_verifier = Kind(
    "train-verifier", TrainVerifierSettings, "Train a verifier on stored states, and report on it.", distributed=True
)
evaluate_verifier = Kind(
    "evaluate-verifier", EvaluateVerifierSettings, "Compare verifiers on any store of their model."
)
embed_books = Kind("embed-books", EmbedBooksSettings, "Turn texts into an inverter's dataset.", predicts=True)
train_inverter = Kind(
    "train-inverter", TrainInverterSettings, "Train a model that turns a state back into text.", distributed=True
)

KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
