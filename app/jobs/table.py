"""The job table: SQLite in WAL mode, shared by servers and their workers."""

import json
import os
import secrets
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

from pydantic_core import to_json

from ..core.errors import Conflict, NotFound, Unavailable
from ..core.files import PRIVATE_FILE, check_version, make_folder, open_private, overlap
from ..store.states import is_store
from .job import ACTIVE, Job, OutputState, State
from .stamps import stamp, stamps_of

VERSION = 3
RESERVE_BYTES = 2**20
_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    claims TEXT NOT NULL,  -- a JSON list of the paths that it writes, relative to the data directory
    job TEXT NOT NULL      -- the whole Job as JSON
);
CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (state);
"""
_USES = """
CREATE VIEW IF NOT EXISTS uses AS  -- what unfinished jobs write or read; commands look here too
SELECT jobs.id, state, value AS path FROM jobs, json_each(claims) WHERE state IN ('queued', 'running')
UNION ALL
SELECT jobs.id, state, value FROM jobs, json_each(job, '$.inputs')
WHERE state IN ('queued', 'running') AND value NOT NULL;
"""


def now() -> datetime:
    return datetime.now(UTC)


class JobTable:
    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        self._folder = folder
        self._path = folder / "jobs.sqlite"
        self._lock = threading.RLock()
        if not self._path.exists():
            self._path.touch(PRIVATE_FILE)  # SQLite gives its other files the same mode
        with self._explaining_errors():
            self._database = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
            version = self._database.execute("PRAGMA user_version").fetchone()[0]
            check_version(self._path, version, VERSION)
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            if not version:
                self._database.executescript(f"{_SCHEMA} {_USES} PRAGMA user_version = {VERSION}")
        self._opened = self._path.stat()
        if version == 1:
            self._upgrade_from_1()
        if version in (1, 2):
            with self._in_use():
                self._database.executescript(f"{_USES} PRAGMA user_version = {VERSION}")

    def check_present(self) -> None:
        """SQLite would go on writing to a file that has been deleted, and no one would ever read it."""
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), self._opened):
                return
        raise Unavailable(
            f"The data directory {self._folder.parent} has lost its job table: it was deleted, replaced or unmounted. "
            "Put it back, or restart the server"
        )

    def log_path(self, job_id: str) -> Path:
        return self._folder / f"{job_id}.log"

    def add(
        self,
        kind: str,
        settings: dict[str, Any],
        model: str | None,
        claims: Collection[Path],
        reads: Collection[Path] = (),
    ) -> Job:
        job = Job(id=secrets.token_hex(6), kind=kind, state="queued", settings=settings, model=model, created_at=now())
        job.inputs, names = self.names(reads), self.names(claims)
        with self._transaction():
            self._database.execute(
                "INSERT INTO jobs (id, state, claims, job) VALUES (?, ?, ?, ?)",
                (job.id, job.state, json.dumps(names), job.model_dump_json()),
            )
        return job

    def names(self, paths: Collection[Path]) -> list[str]:
        return list(dict.fromkeys(map(self._relative, paths)))

    def claims(self, job_id: str) -> list[str]:
        """What it writes, or has written."""
        with self._in_use():
            rows = self._database.execute("SELECT claims FROM jobs WHERE id = ?", (job_id,)).fetchall()
        return [name for (claims,) in rows for name in json.loads(claims)]

    def writer_of(self, name: str) -> Job | None:
        """The newest job that has written there, or is to."""
        with self._in_use():
            return next(reversed([job for job, _ in self._claimants(name.__eq__)]), None)

    def get(self, job_id: str) -> Job:
        for job in self._select("WHERE id = ?", job_id):
            return job
        raise NotFound(f"No job has the id {job_id!r:.80}")

    def newest(self, states: Collection[State] = get_args(State), limit: int = -1, offset: int = 0) -> list[Job]:
        marks = ", ".join("?" * len(states))
        return self._select(f"WHERE state IN ({marks}) ORDER BY number DESC LIMIT ? OFFSET ?", *states, limit, offset)

    def change(self, job_id: str, while_in: Collection[State], **fields: Any) -> Job | None:
        """Sets the fields, unless the job has left those states: then nothing changes, and None comes back."""
        with self._transaction():
            job = self.get(job_id)
            if job.state not in while_in:
                return None
            job = Job.model_validate_json(as_json(job.model_dump() | fields))
            if job.state != "running":
                job.progress.seconds_left = None
            if job.state == "succeeded":
                self._take_outputs(job)
            self._save(job)
        return job

    def remove(self, job_id: str) -> None:
        """The job and its log. Its outputs stay."""
        with self._transaction():
            if (state := self.get(job_id).state) in ACTIVE:
                raise Conflict(f"Job {job_id} is {state}: cancel it first")
            self._database.execute("DELETE FROM jobs WHERE id = ?", (job_id,))
        self.log_path(job_id).unlink(missing_ok=True)

    def note_change(self, name: str, state: OutputState) -> None:
        """Tells the jobs that wrote this file or folder, or a part of it. On a full disk, `checked` notices it."""
        with suppress(Unavailable), self._transaction():
            for job, claim in self._claimants(lambda claim: overlap(Path(claim), Path(name))):
                # A user's file in a store's folder is no part of the store.
                is_beside = Path(claim) in Path(name).parents and is_store(self._folder.parent / claim)
                if job.state == "succeeded" and not job.output_state and not is_beside:
                    self._save(job.without(max(claim, name, key=len), state))

    def checked(self, job: Job) -> Job:
        """Also notices what was done to its outputs by a command, a shell or a job that has not ended."""
        if job.state != "succeeded" or job.output_state:
            return job
        data_dir = self._folder.parent
        missing = [name for name in job.outputs if not (data_dir / name).exists()]
        changed = missing or [name for name, own in job.output_stamps.items() if stamp(data_dir / name) != own]
        if not changed:
            return job
        with self._in_use():
            others = [other for other, _ in self._claimants(set(job.outputs).__contains__)]
        ended = job.finished_at or job.created_at
        later = [other.id for other in others if other.started_at and other.started_at > ended]
        return job.without(changed[0], "deleted" if missing and not later else "replaced", next(iter(later), None))

    def keep_reserve(self) -> None:
        """Sets disk space aside, so that a job which fills the disk can still be marked as failed."""
        with suppress(OSError), open_private(self._folder / "reserve", "wb") as reserve:
            reserve.write(secrets.token_bytes(RESERVE_BYTES))

    def release_reserve(self) -> None:
        (self._folder / "reserve").unlink(missing_ok=True)

    def _relative(self, path: Path) -> str:
        data_dir = self._folder.parent
        return str(path.relative_to(data_dir) if path.is_relative_to(data_dir) else path)

    def _save(self, job: Job) -> None:
        values = (job.state, job.model_dump_json(), job.id)
        self._database.execute("UPDATE jobs SET state = ?, job = ? WHERE id = ?", values)

    def _set_claims(self, job_id: str, names: list[str]) -> None:
        self._database.execute("UPDATE jobs SET claims = ? WHERE id = ?", (json.dumps(names), job_id))

    def _claimants(self, is_meant: Callable[[str], bool]) -> Iterator[tuple[Job, str]]:
        for job_id, claims in self._database.execute("SELECT id, claims FROM jobs ORDER BY number").fetchall():
            if claim := next(filter(is_meant, json.loads(claims)), None):
                yield self.get(job_id), claim

    def _take_outputs(self, job: Job) -> None:
        """From now on they are this job's, and no longer those of any that ended before it."""
        self._set_claims(job.id, job.outputs)
        for other, claim in self._claimants(set(job.outputs).__contains__):
            has_written = other.id != job.id and other.state not in ACTIVE and other.started_at
            if has_written and not other.output_state and (other.finished_at or now()) <= (job.finished_at or now()):
                self._save(other.without(claim, "replaced", job.id))

    def _upgrade_from_1(self) -> None:
        """Version 1 had absolute claims, and did not know which job's outputs another had replaced."""
        with self._transaction():
            for job_id, claims in self._database.execute("SELECT id, claims FROM jobs").fetchall():
                self._set_claims(job_id, [self._relative(Path(name)) for name in json.loads(claims)])
            for job in sorted(self.newest(["succeeded"]), key=lambda job: job.finished_at or job.created_at):
                job.output_stamps = stamps_of(self._folder.parent, job.outputs)
                self._save(job)
                self._take_outputs(job)
            self._database.execute("PRAGMA user_version = 2")

    def _select(self, clause: str, *values: Any) -> list[Job]:
        with self._in_use():
            rows = self._database.execute(f"SELECT job FROM jobs {clause}", values).fetchall()
        return [Job.model_validate_json(job) for (job,) in rows]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._in_use(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self.check_present()
        with self._lock, self._explaining_errors():
            yield

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"The job table {self._path} cannot be used: {error}") from None


def as_json(value: Any) -> bytes:
    """A NaN loss becomes null, and a numpy or torch value a plain one, rather than failing the job."""
    return to_json(
        value, inf_nan_mode="null", fallback=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd)
    )
