"""The kinds of job. A kind's route, command and Python function all follow from its line at the end."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..core.errors import Conflict, InvalidInput
from ..core.escapes import escape_hint
from ..core.files import explaining_disk_errors, nearest_existing
from ..core.settings import Settings
from ..core.strict import describe, parse
from ..core.system import prepare_threads, require_posix
from .context import Context, JobResult, Watcher, process_rank
from .job_settings import JobSettings
from .ownership.claims import claimed
from .ownership.owners import Owner, check_owner
from .paths import Paths

LOADING_SETTINGS = ("model", "revision", "adapter", "dtype", "quantize", "device", "runner", "threads", "kv_cache_mb")
MODEL_SETTINGS = (*LOADING_SETTINGS, "api_key")
_MEANING = ("entailment_model",)
_UPSTREAMS = (*_MEANING, "upstream", "upstream_timeout_seconds", "upstream_concurrency")
_READ_FIRST = ("verdict", "findings", "warnings", "next_step")


@dataclass(frozen=True)
class Kind:
    """The package named after it holds `settings.py` with `<Name>Settings`, and `run.py` with `run`."""

    name: str
    summary: str
    next_step: str | None = None
    """What to do with its output, where its report does not say."""
    writes: Owner | None = None
    """What its output is, if not plain files."""
    predicts: bool = False
    """It calls `context.predict`, so a local run takes `url`, or the settings of a model to load."""
    distributed: bool = False
    """Under `accelerate launch` every process runs it; otherwise only the first does."""
    spreads: bool = False
    """With a `ray_address`, its shards are Ray tasks."""
    also_takes: tuple[str, ...] = ()
    """More of the operator's settings."""

    @property
    def settings(self) -> type[JobSettings]:
        """Imported on first use, so that a command pays for its own kind alone."""
        return getattr(self._module("settings"), f"{self.name.title().replace('-', '')}Settings")

    @property
    def operator_settings(self) -> tuple[str, ...]:
        """The fields of `Settings` that a local run takes; under a server they are the server's."""
        cluster = ("ray_address",) if self.spreads else ()
        return ("data_dir", "trust_remote_code", *(MODEL_SETTINGS if self.predicts else ()), *cluster, *self.also_takes)

    def parse(self, values: Any, paths: Paths) -> JobSettings:
        paths.reads = []
        try:
            settings = self.settings.model_validate(values, context=paths)
        except ValidationError as error:
            raise InvalidInput(describe(error.errors()).removeprefix("body: ")) from None
        settings._named_inputs = paths.reads
        return settings

    @contextmanager
    def claim(self, settings: JobSettings, data_dir: Path, *, is_queued: bool = False) -> Iterator[None]:
        """Keeps others from changing what the run reads, and from using what it writes."""
        with ExitStack() as held:
            with explaining_disk_errors():
                held.enter_context(
                    claimed(settings.read_paths(data_dir), settings.claimed_paths(data_dir), is_queued=is_queued)
                )
            yield

    def check(self, settings: JobSettings, context: Context) -> None:
        if hint := next(_unread_escapes(settings), None):
            raise InvalidInput(hint)
        with explaining_disk_errors():
            for path in settings.claimed_paths(context.data_dir):
                check_owner(path.resolve(), self.writes)
            for path in settings.output_paths(context.data_dir):
                if not (folder := nearest_existing(path.parent)).is_dir():
                    raise InvalidInput(f"{path} cannot be written, because {folder} is a file")
                if _holds_something(path) and not (settings.overwrite or context.resume):
                    raise Conflict(f"{path} exists already: set overwrite to replace it, or resume its job")
            settings.check(context)

    def run(self, settings: JobSettings, context: Context) -> JobResult:
        prepare_threads(context.settings.threads)
        if self.spreads:
            context.spread(predicts=self.predicts)
        with explaining_disk_errors():
            result = self._module("run").run(settings, context)
        advice = {"next_step": self.next_step} if self.next_step and result.outputs else {}
        report = advice | result.report | ({"warnings": context.warnings} if context.warnings else {})
        return replace(result, report={name: report[name] for name in _READ_FIRST if name in report} | report)

    def __call__(
        self, *, url: str | None = None, resume: bool = False, watcher: Watcher | None = None, **values: Any
    ) -> JobResult:
        """Runs the job in this process, with its settings as keywords."""
        require_posix(self.name)
        is_first = process_rank() == 0
        if not (is_first or self.distributed):
            return JobResult([])
        operator = {name: values.pop(name) for name in self.operator_settings if name in values}
        if url and (unused := [name for name in LOADING_SETTINGS if name in operator]):
            raise InvalidInput(f"With url the server's own model is used, so {unused[0]} cannot be set")
        if self.predicts and operator.get("ray_address") and not url:
            raise InvalidInput("ray_address needs url: the tasks ask a server, whose replicas hold the model")
        settings = self.parse(values, Paths())
        with Context(parse(Settings, operator), url=url, resume=resume, watcher=watcher) as context:
            if not is_first:
                return self.run(settings, context)
            with self.claim(settings, context.data_dir):
                self.check(settings, context)
                return self.run(settings, context)

    def _module(self, name: str) -> Any:
        return import_module(f".{self.name.replace('-', '_')}.{name}", __package__)


def _unread_escapes(settings: JobSettings) -> Iterator[str]:
    for name, value in settings:
        texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        if hint := escape_hint(name, texts):
            yield hint


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


_TRAIN = "Run train-verifier on this store."

collect = Kind(
    "collect",
    "Store a dataset's answers, labels and states.",
    _TRAIN,
    "store",
    predicts=True,
    spreads=True,
    also_takes=_UPSTREAMS,
)
relabel = Kind(
    "relabel", "Give a store other labels, from a file or a grading.", _TRAIN, "store", also_takes=_UPSTREAMS
)
train_verifier = Kind(
    "train-verifier",
    "Train a verifier on stored states, and report on it.",
    writes="verifier",
    distributed=True,
    also_takes=_MEANING,
)
evaluate_verifier = Kind("evaluate-verifier", "Compare verifiers on any store of their model.", also_takes=_UPSTREAMS)
answer_questions = Kind(
    "answer",
    "Answer each question of a file, or abstain; or check the answers that it has.",
    predicts=True,
    also_takes=_UPSTREAMS,
)
run_eval = Kind(
    "eval",
    "Run lm-eval tasks, and keep each sample's state, answer, score and cap flag.",
    _TRAIN,
    "store",
    predicts=True,
)
tokenize = Kind("tokenize", "Cut a text corpus into overlapping training windows.", spreads=True)
embed_books = Kind(
    "embed-books", "Turn texts into an inverter's dataset.", "Run train-inverter on this file.", predicts=True
)
train_inverter = Kind(
    "train-inverter",
    "Train a model that turns a state back into text.",
    "Give states to `lasttoken invert`.",
    distributed=True,
)

KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
