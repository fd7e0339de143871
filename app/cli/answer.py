"""`lasttoken answer`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..pipelines.kinds import answer_questions
from .kinds import Resume, Url, command_of, run_here


def register(app: typer.Typer) -> None:
    @command_of(app, answer_questions, without=["input_file"])
    def command(
        file: Annotated[Path, typer.Argument(help="A table with the column question, or a .txt file with one a line.")],
        url: Url = None,
        resume: Resume = False,
        **values: Any,
    ) -> None:
        shows_bar = "output" in values or not sys.stdout.isatty()
        result = run_here(answer_questions, shows_bar, input_file=file, url=url, resume=resume, **values)
        typer.echo(result.report["verdict"], err=True)
