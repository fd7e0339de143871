"""The process that runs one job. It prints its outcome as JSON; whatever else is printed goes to the job's log."""

import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from ..core.errors import LasttokenError, Unavailable
from ..core.settings import Settings
from ..pipelines.context import Context, Watcher
from ..pipelines.kinds import KINDS
from ..pipelines.ownership.owners import JOBS_FOLDER
from .admission import confine
from .confinement import ConfinedPaths
from .job import Job
from .stamps import stamps_of
from .table import JobTable, as_json, now
from .time_left import Pace

SETTINGS_VARIABLE = "LASTTOKEN_WORKER_SETTINGS"
SAVE_SECONDS = 0.2
NICENESS = 10
logger = logging.getLogger("lasttoken.job")


class TableWatcher(Watcher):
    """Gathers news, and saves it from a thread of its own so that the pipeline never waits for the table."""

    def __init__(self, table: JobTable, job: Job) -> None:
        self.news: dict[str, Any] = {"progress": job.progress, "status": job.status}
        self._pace = Pace()
        threading.Thread(target=self._keep_saving, args=(table, job.id), daemon=True).start()

    def progress(self, done: float, total: float | None, unit: str) -> None:
        self.news = self.news | {"progress": self._pace.advance(time.monotonic(), done, total, unit)}

    def status(self, values: dict[str, Any]) -> None:
        self.news = self.news | {"status": self.news["status"] | json.loads(as_json(values))}

    def _keep_saving(self, table: JobTable, job_id: str) -> None:
        saved = self.news
        while True:
            time.sleep(SAVE_SECONDS)
            if (news := self.news) is not saved:
                with suppress(Unavailable):
                    table.change(job_id, ["running"], **news)
                    saved = news


def run_job(job_id: str, url: str, settings: Settings) -> dict[str, Any]:
    """Returns the fields that close the job."""
    table = JobTable(settings.data_dir / JOBS_FOLDER)
    job = table.get(job_id)
    watcher, paths = TableWatcher(table, job), ConfinedPaths(settings)
    try:
        with Context(settings, url=url, resume=job.started_at is not None, watcher=watcher) as context:
            logger.info("%s %s", "Resuming" if context.resume else "Starting", job.kind)
            kind = KINDS[job.kind]
            job_settings = confine(kind, job.settings, context)
            with kind.claim(job_settings, paths.data_dir, is_queued=True):
                kind.check(job_settings, context)
                if not table.change(job_id, ["running"], started_at=job.started_at or now()):
                    return {}
                result = kind.run(job_settings, context)
    except Exception as error:
        message = str(error) if isinstance(error, LasttokenError) else f"{type(error).__name__}: {error}"
        # A file name need not be valid text.
        message = paths.shorten(message).encode(errors="backslashreplace").decode()
        logger.error(
            "Failed: %s", message if isinstance(error, LasttokenError) else paths.shorten(traceback.format_exc())
        )
        return watcher.news | {"state": "failed", "error": message}
    logger.info("Succeeded")
    outputs = list(map(paths.show, result.outputs))
    ending = {"outputs": outputs, "output_stamps": stamps_of(paths.data_dir, outputs), "report": result.report}
    return watcher.news | ending | {"state": "succeeded"}


def _die_with_the_server() -> None:
    """The server holds the other end of standard input and never writes, so a read ends only when it is gone."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main(job_id: str, url: str) -> None:
    threading.Thread(target=_die_with_the_server, daemon=True).start()
    os.nice(NICENESS)
    outcome_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("lasttoken").setLevel(logging.INFO)
    # The server is on this machine, whatever proxy leads to the Hub.
    os.environ["no_proxy"] = f"{getproxies().get('no', '')},{urlsplit(url).hostname}".lstrip(",")
    settings = Settings(**json.loads(os.environ.pop(SETTINGS_VARIABLE)))
    with outcome_pipe:
        outcome_pipe.write(as_json(run_job(job_id, url, settings)))
    os._exit(0)  # a failed job may leave threads behind that a normal exit would wait for


if __name__ == "__main__":
    main(*sys.argv[1:])
