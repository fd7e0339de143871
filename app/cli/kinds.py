"""A kind of job as a command, run in this process."""

import json
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from ..core.settings import Settings
from ..jobs.table import as_json
from ..pipelines.context import JobResult, process_rank
from ..pipelines.kinds import KINDS, Kind
from .options import Command, options_from
from .progress import progress_bar

Resume = Annotated[bool, typer.Option("--resume", help="Continue a run that was stopped.")]
Url = Annotated[str | None, typer.Option(help="A running server to use, instead of loading the model here.")]


def register(app: typer.Typer, name: str) -> None:
    kind = KINDS[name]

    def command(resume: Resume = False, **values: Any) -> None:
        result = run_here(kind, resume=resume, **values)
        if process_rank() == 0:
            print(json.dumps(json.loads(as_json(result)), indent=2))

    def with_a_model(url: Url = None, resume: Resume = False, **values: Any) -> None:
        command(resume, url=url, **values)

    command_of(app, kind)(with_a_model if kind.predicts else command)


def command_of(app: typer.Typer, kind: Kind, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a function the kind's name, and its settings as options."""

    def decorate(command: Command) -> Command:
        command = options_from(kind.settings, kind.settings.model_fields.keys() - set(without))(command)
        return app.command(kind.name, help=kind.summary)(options_from(Settings, kind.operator_settings)(command))

    return decorate


def run_here(kind: Kind, shows_bar: bool = True, **values: Any) -> JobResult:
    with progress_bar(kind.name, hidden=process_rank() > 0, shows_bar=shows_bar) as bar:
        return kind(watcher=bar, **values)
