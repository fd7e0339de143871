"""`lasttoken eval`."""

from typing import Any

import typer

from ..harnesses.report import as_table
from ..pipelines.kinds import run_eval
from .kinds import Resume, Url, command_of, run_here


def register(app: typer.Typer) -> None:
    @command_of(app, run_eval)
    def command(url: Url = None, resume: Resume = False, **values: Any) -> None:
        report = run_here(run_eval, url=url, resume=resume, **values).report
        typer.echo(f"{as_table(report)}\nSaved in {values['output']}")
