"""`lasttoken jobs`, which shows a server's."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..client import Client
from ..core.settings import Settings
from ..core.strict import parse
from ..jobs.job import Job, JobList
from ..jobs.key import read_admin_key
from .options import ServerUrl, options_from


def register(app: typer.Typer) -> None:
    app.command()(jobs)


@options_from(Settings, only=("data_dir", "admin_key"))
def jobs(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Print this job in full, as JSON.")] = None,
    url: ServerUrl = None,
    **values: Any,
) -> None:
    """Show a server's jobs."""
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
