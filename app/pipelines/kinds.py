"""The kinds of job. A kind's route, command and Python function all follow from its line at the end."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import Conflict, InvalidInput
from ..schemas import describe, parse
from ..settings import Settings
from .context import Context, Result, Watcher
from .job_settings import JobSettings
from .paths import Paths

MODEL_SETTINGS = ("model", "revision", "dtype", "device", "runner", "kv_cache_mb", "api_key")


@dataclass(frozen=True)
class Kind:
    """The package named after it holds `settings.py`, and `run.py` with `run(settings, context) -> Result`."""

    name: str
    settings: type[JobSettings]
    summary: str
    predicts: bool = False
    """It calls `context.predict`, so a local run takes `url`, or the settings of a model to load."""

    @property
    def operator_settings(self) -> tuple[str, ...]:
        """The fields of `Settings` that a local run takes; under a server they are the server's."""
        return ("data_dir", "trust_remote_code", *(MODEL_SETTINGS if self.predicts else ()))

    def parse(self, values: Any, paths: Paths) -> JobSettings:
        try:
            return self.settings.model_validate(values, context=paths)
        except ValidationError as error:
            raise InvalidInput(describe(error.errors())) from None

    def check(self, settings: JobSettings, context: Context) -> None:
        if not (settings.overwrite or context.resume):
            for path in settings.output_paths(context.data_dir):
                if _holds_something(path):
                    raise Conflict(f"{path} exists already: set overwrite to replace it, or resume its job")
        settings.check(context)

    def run(self, settings: JobSettings, context: Context) -> Result:
        return import_module(f".{self.name.replace('-', '_')}.run", __package__).run(settings, context)

    def __call__(
        self, *, url: str | None = None, resume: bool = False, watcher: Watcher | None = None, **values: Any
    ) -> Result:
        """Runs the job in this process, with its settings as keywords."""
        operator = {name: values.pop(name) for name in self.operator_settings if name in values}
        settings = self.parse(values, Paths())
        with Context(parse(Settings, operator), url=url, resume=resume, watcher=watcher) as context:
            self.check(settings, context)
            return self.run(settings, context)


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
