"""A command for each kind of job, run here, and `lasttoken jobs`, which shows a server's."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..api.schemas import parse
from ..core.settings import Settings
from ..jobs.job import Job, JobList
from ..jobs.key import read_admin_key
from ..jobs.table import as_json
from ..pipelines.context import process_rank
from ..pipelines.kinds import KINDS, Kind
from .options import Command, options_from
from .progress import progress_bar

Resume = Annotated[bool, typer.Option("--resume", help="Continue a run that was stopped.")]
Url = Annotated[str | None, typer.Option(help="A running server to use, instead of loading the model here.")]


def register(app: typer.Typer) -> None:
    for kind in KINDS.values():
        command = options_from(kind.settings)(_command_for(kind))
        app.command(kind.name, help=kind.summary)(options_from(Settings, kind.operator_settings)(command))
    app.command()(jobs)


def _command_for(kind: Kind) -> Command:
    def run(resume: Resume = False, **values: Any) -> None:
        with progress_bar(kind.name, hidden=process_rank() > 0) as bar:
            result = kind(resume=resume, watcher=bar, **values)
        if process_rank() == 0:
            print(json.dumps(json.loads(as_json(result)), indent=2))

    def run_with_a_model(url: Url = None, resume: Resume = False, **values: Any) -> None:
        run(resume, url=url, **values)

    return run_with_a_model if kind.predicts else run


@options_from(Settings, only=("data_dir", "admin_key"))
def jobs(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Print this job in full, as JSON.")] = None,
    url: Annotated[
        str | None, typer.Option(help="The server. Default: this machine, at LASTTOKEN_PORT or 8000.")
    ] = None,
    **values: Any,
) -> None:
    """Show a server's jobs."""
    from ..client import Client

    settings = parse(Settings, values)
    with Client(url or f"http://127.0.0.1:{settings.port}", read_admin_key(settings), retries=0) as client:
        if job_id:
            print(json.dumps(client.get(f"/admin/jobs/{quote(job_id, safe='')}"), indent=2))
            return
        listing = JobList.model_validate(client.get("/admin/jobs"))
    short = [Column(name, no_wrap=True) for name in ("id", "kind", "state")]
    table = Table(*short, "progress", Column("outputs or error", overflow="fold"), box=None)
    for job in listing.jobs:
        table.add_row(*map(Text, _cells(job)))
    Console().print(table)


def _cells(job: Job) -> list[str]:
    progress = job.progress
    done = f"{progress.done / progress.total:.0%}" if progress.total else f"{progress.done:,.0f} {progress.unit}"
    left = "" if progress.seconds_left is None else f", {progress.seconds_left:,.0f} s left"
    outputs = ", ".join(job.outputs[:2]) + (f" and {len(job.outputs) - 2} more" if len(job.outputs) > 2 else "")
    # Errors and file names quote users' text, which must not steer the terminal.
    ending = "".join(letter if letter.isprintable() else " " for letter in job.error or outputs)
    return [job.id, job.kind, job.state, done + left, ending]
