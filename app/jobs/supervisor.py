"""Runs the table's jobs one at a time, oldest first, each in a worker process.

A job's log file is also its lock, held by the supervisor and inherited by the worker. So two runs of one job never
overlap, and a job marked as running whose lock is free was interrupted.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from ..core.errors import Conflict, InvalidInput, Unavailable
from ..core.files import open_private
from ..core.settings import Settings
from ..core.system import describe_ending, require_posix
from ..pipelines.context import Context
from ..pipelines.kinds import KINDS, Kind
from ..pipelines.ownership.claims import claimed
from ..pipelines.ownership.owners import JOBS_FOLDER, remove
from ..pipelines.replies import replies_folder
from ..store.states import Manifest
from . import worker
from .admission import confine
from .job import ACTIVE, Job, State
from .table import JobTable, now

MAX_DEATHS = 5
IDLE_SECONDS = 1.0
WATCH_SECONDS = 0.1
CANCEL_SECONDS = 10
logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        require_posix("The server")
        self._given, self._data_dir = settings, settings.data_dir.resolve()
        self.table = JobTable(self._data_dir / JOBS_FOLDER)
        self._admitting = threading.Lock()
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._note_inputs()

    @property
    def _settings(self) -> Settings:
        """As they are now: on vLLM, they name the model only once it has loaded."""
        return self._given.model_copy(update={"data_dir": self._data_dir})

    def _model_for(self, kind: Kind) -> str | None:
        return self._given.model if kind.predicts and not self._given.awaits_model else None

    def submit(self, kind: Kind, values: Any) -> Job:
        data_dir, context = self._data_dir, Context(self._settings)
        with self._admitting, kind.claim(settings := confine(kind, values, context), data_dir):
            kind.check(settings, context)
            paths = settings.claimed_paths(data_dir), settings.read_paths(data_dir)
            job = self.table.add(kind.name, values, self._model_for(kind), *paths)
        self._wake.set()
        return job

    def remove(self, job_id: str) -> None:
        """A stopped job is the only way to finish its store, so it outlives that."""
        job, outputs = self.table.get(job_id), self.table.claims(job_id)
        for name in outputs if job.resumable and job.started_at else []:
            if _is_unfinished(self._data_dir / name) and self.table.writer_of(name) == job:
                raise Conflict(
                    f"Job {job_id} has not finished the store {name}: resume the job, or delete the store first"
                )
        self.table.remove(job_id)
        for name in outputs:  # what only a resume would have used
            path = self._data_dir / name
            kept = [replies_folder(path), path.with_name(f".{path.name}.receipts")]
            if any(map(Path.exists, kept)) and not self.table.writer_of(name):
                with suppress(Conflict), claimed(writes=[path]):
                    remove(kept)

    def cancel(self, job_id: str) -> Job:
        """Returns once the worker is gone, so that the job's files have stopped changing."""
        job = self.table.change(job_id, ACTIVE, state="cancelled", finished_at=now()) or self.table.get(job_id)
        if job.state != "cancelled":
            raise Conflict(f"Job {job_id} has {job.state} already")
        for _ in range(round(CANCEL_SECONDS / WATCH_SECONDS)):
            with self._lock(job_id) as log:
                if log:
                    break
            time.sleep(WATCH_SECONDS)
        return job

    def resume(self, job_id: str, changes: dict[str, Any] | None = None) -> Job:
        """With `changes` to its settings, such as a mended file under a new name. A refusal changes nothing."""
        with self._admitting:
            stopped, data_dir = self.table.get(job_id), self._data_dir
            if stopped.state not in ("failed", "cancelled"):
                raise Conflict(f"Only a failed or cancelled job resumes; the state of {job_id} is {stopped.state}")
            if not stopped.resumable:
                raise Conflict(f"Job {job_id} cannot be resumed: {stopped.output_notice}. Start a new job")
            kind, values = KINDS[stopped.kind], stopped.settings | (changes or {})
            context = Context(self._settings, resume=stopped.started_at is not None)
            settings = confine(kind, values, context)
            outputs = self.table.names(settings.claimed_paths(data_dir))
            if changes and outputs[:1] != self.table.claims(job_id)[:1]:
                raise InvalidInput("A resumed job keeps its output: start a new job for another")
            with kind.claim(settings, data_dir):
                kind.check(settings, context)
                own = {"settings": values, "inputs": self.table.names(settings.read_paths(data_dir))}
                fresh = {"state": "queued", "model": self._model_for(kind), "error": None, "finished_at": None}
                job = self.table.change(job_id, ["failed", "cancelled"], **own, **fresh)
        self._wake.set()
        return job or self.table.get(job_id)

    def _note_inputs(self) -> None:
        """Of the jobs that were queued while the table had an older version."""
        for job in self.table.newest(ACTIVE):
            if job.inputs is None:
                with suppress(InvalidInput):
                    reads = confine(KINDS[job.kind], job.settings, Context(self._settings)).read_paths(self._data_dir)
                    self.table.change(job.id, ACTIVE, inputs=self.table.names(reads))

    def start(self, url: str) -> None:
        """`url` is where workers reach the model."""
        self._thread = threading.Thread(target=self._supervise, args=(url,), name="supervisor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Kills the worker. Its job resumes at the next start."""
        self._stopping.set()
        self._wake.set()
        if self._thread:
            self._thread.join()

    def _supervise(self, url: str) -> None:
        logged = None
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                ran, logged = self._run_next(url), None
                if ran:
                    continue
            except Exception as error:  # this thread must outlive a full disk or a locked table
                if repr(error) != logged:
                    logger.error("Jobs are held up: %s", logged := repr(error))
            self._wake.wait(IDLE_SECONDS)

    def _run_next(self, url: str) -> bool:
        for job in reversed(self.table.newest(ACTIVE)):
            if job.model not in (None, self._settings.model):
                continue
            with self._lock(job.id) as log:
                if log and self._record(job.id, ACTIVE, state="running"):
                    self.table.keep_reserve()
                    if outcome := self._run(job, url, log):
                        self._record(job.id, ["running"], **outcome, finished_at=now())
                    return True
        return False

    def _run(self, job: Job, url: str, log: BinaryIO) -> dict[str, Any] | None:
        """Replaces a worker that dies, for as long as the job gets further. None if the job was taken away."""
        deaths, furthest = 0, job.progress.done
        while deaths < MAX_DEATHS:
            with self._worker(job.id, url, log) as process:
                printed = self._watch(job.id, process)
            if not self._is_wanted(job.id):
                return None
            with suppress(ValueError):
                return json.loads(printed)
            ending = describe_ending(process.returncode)
            with suppress(OSError):
                log.write(f"The worker {ending}\n".encode())
            done = self.table.get(job.id).progress.done
            deaths, furthest = (1, done) if done > furthest else (deaths + 1, furthest)
        return {
            "state": "failed",
            "error": f"The worker died {deaths} times without getting further. The last {ending}",
        }

    @contextmanager
    def _worker(self, job_id: str, url: str, log: BinaryIO) -> Iterator[subprocess.Popen[bytes]]:
        key = self._settings.api_key
        settings = self._settings.model_dump(mode="json") | {
            "admin_key": None,
            "api_key": key and key.get_secret_value(),
        }
        environment = {name: value for name, value in os.environ.items() if name != "LASTTOKEN_ADMIN_KEY"}
        lifeline, our_end = os.pipe()
        with os.fdopen(lifeline), os.fdopen(our_end, "w"):
            # -P keeps the working directory, which may be where uploads land, out of the import path.
            command = [sys.executable, "-P", "-u", "-m", worker.__name__, job_id, url]
            with subprocess.Popen(
                command,
                stdin=lifeline,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment | {worker.SETTINGS_VARIABLE: json.dumps(settings)},
                start_new_session=True,
            ) as process:
                try:
                    yield process
                finally:
                    _kill_group(process)

    def _watch(self, job_id: str, process: subprocess.Popen[bytes]) -> bytes:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=WATCH_SECONDS)[0]
            # A dead worker's children would keep its pipe open.
            if process.poll() is not None or not self._is_wanted(job_id):
                _kill_group(process)

    def _is_wanted(self, job_id: str) -> bool:
        return not self._stopping.is_set() and self._state(job_id) == "running"

    def _state(self, job_id: str) -> str:
        return self.table.get(job_id).state

    def _record(self, job_id: str, while_in: Collection[State], **fields: Any) -> Job | None:
        try:
            return self.table.change(job_id, while_in, **fields)
        except Unavailable:
            self.table.release_reserve()
            return self.table.change(job_id, while_in, **fields)

    @contextmanager
    def _lock(self, job_id: str) -> Iterator[BinaryIO | None]:
        """The job's log, open for appending; None while a run holds it."""
        with open_private(self.table.log_path(job_id), "ab", buffering=0) as log:
            yield log if lock_descriptor(log.fileno(), blocking=False) else None


def _is_unfinished(path: Path) -> bool:
    with suppress(InvalidInput):
        return (manifest := Manifest.read(path)).rows > 0 and not manifest.complete
    return False


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
