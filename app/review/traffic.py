"""`traffic/traffic.sqlite`: recorded decisions, counts of all decisions, and the labels that reviews gave."""

import json
import math
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import load, save

from ..core.errors import InvalidInput, NotFound, Unavailable
from ..core.files import check_version

FOLDER, FILE, VERSION = "traffic", "traffic.sqlite", 1
HOUR, DAY = 3600, 86400
ID_PREFIX = "ans_"
_COUNTS_DAYS = 400
_SCHEMA = """
CREATE TABLE IF NOT EXISTS answers (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, time REAL NOT NULL, mode TEXT NOT NULL,
    verifier TEXT, version INTEGER, digest TEXT, level REAL, confidence REAL, reason TEXT,
    unfamiliar INTEGER NOT NULL, as_calibrated INTEGER NOT NULL, feedback INTEGER,
    input TEXT NOT NULL, answer TEXT, candidates TEXT NOT NULL, states BLOB
);
CREATE INDEX IF NOT EXISTS answers_by_digest ON answers (digest, level, reason, time);
CREATE INDEX IF NOT EXISTS answers_by_time ON answers (time);
CREATE TABLE IF NOT EXISTS counts (  -- the level is 0 where none was asked for
    digest TEXT, level REAL, hour INTEGER, asked INTEGER, answered INTEGER, unfamiliar INTEGER,
    PRIMARY KEY (digest, level, hour)
);
CREATE TABLE IF NOT EXISTS limits (one INTEGER PRIMARY KEY, bytes INTEGER, seconds REAL);
CREATE TABLE IF NOT EXISTS labels (id TEXT PRIMARY KEY, label INTEGER, source TEXT);  -- a null label is a skip
CREATE TABLE IF NOT EXISTS reviews (
    digest TEXT, level REAL, opened REAL, pool TEXT, finished INTEGER, PRIMARY KEY (digest, level)
);
CREATE TABLE IF NOT EXISTS draws (
    number INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT, level REAL, since REAL, id TEXT UNIQUE,
    time REAL,  -- of the answer
    newest INTEGER  -- of all answers at the draw
);
CREATE INDEX IF NOT EXISTS draws_by_audit ON draws (digest, level, since);
"""


def new_answer_id() -> str:
    """Unguessable, since it is all that feedback needs."""
    return f"{ID_PREFIX}{secrets.token_hex(12)}"


def level_of(accuracy: float) -> float:
    """Rounded down, so that callers cannot open any number of audits, and none tests more than was promised."""
    return math.floor(round(1000 * accuracy, 6)) / 1000


@dataclass(frozen=True)
class RecordedAnswer:
    """One decision, or one plain answer."""

    answer_id: str
    mode: str
    input: Any  # as the request gave it
    answer: str | None  # the leading candidate, even where it was withheld
    verifier: str | None = None
    version: int | None = None
    digest: str | None = None
    accuracy: float | None = None
    confidence: float | None = None
    reason: str | None = None
    unfamiliar: bool = False
    as_calibrated: bool = True
    candidates: Sequence[Mapping[str, Any]] = ()
    states: Mapping[int, ArrayLike] = field(default_factory=dict)  # by layer, a row for each candidate
    time: float = field(default_factory=time.time)

    def row(self) -> dict[str, Any]:
        states = {str(layer): np.ascontiguousarray(each, np.float32) for layer, each in self.states.items()}
        return vars(self) | {
            "level": level_of(self.accuracy or 0),
            "unfamiliar": int(self.unfamiliar),
            "confidence": None if self.confidence is None else float(self.confidence),
            "input": orjson.dumps(self.input).decode(),
            "candidates": orjson.dumps(list(self.candidates), option=orjson.OPT_SERIALIZE_NUMPY).decode(),
            "states": save(states) if states else None,
        }


@dataclass(frozen=True)
class Recorded:
    answer_id: str
    time: float
    mode: str
    input: Any
    answer: str | None
    verifier: str | None
    label: Literal[0, 1] | None
    source: Literal["person", "judge", "feedback"] | None


class Traffic:
    """Any number of threads and processes may share it. A transaction is whole or absent after a kill."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / FOLDER / FILE

    @contextmanager
    def opened(self, *, to_write: bool = False) -> Iterator[sqlite3.Connection]:
        """One transaction. Reading a file that is not there finds it empty, and does not make it."""
        if to_write:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(0o600)
        place = self.path if self.path.exists() else ":memory:"
        try:
            # The default journal, since a write-ahead log keeps deleted text, and fails on a network's file system.
            with closing(sqlite3.connect(place, timeout=30, isolation_level=None)) as database:
                database.row_factory = sqlite3.Row
                check_version(self.path, version := database.execute("PRAGMA user_version").fetchone()[0], VERSION)
                if not version:
                    database.execute("PRAGMA auto_vacuum = FULL")
                    database.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {VERSION}; COMMIT")
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE" if to_write else "BEGIN")
                yield database
                database.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"{FOLDER}/{FILE} cannot be used: {error}") from error

    def write(
        self, counted: Sequence[RecordedAnswer], kept: Sequence[Mapping[str, Any]], limits: tuple[int, float] | None
    ) -> None:
        """Then the oldest go. Without `limits`, those of the last server that recorded still hold."""
        with self.opened(to_write=True) as database:
            database.executemany(
                "INSERT OR IGNORE INTO answers VALUES (NULL, :answer_id, :time, :mode, :verifier, :version, :digest, "
                ":level, :confidence, :reason, :unfamiliar, :as_calibrated, NULL, "
                ":input, :answer, :candidates, :states)",
                kept,
            )
            database.executemany(
                "INSERT INTO counts VALUES (?1, ?2, ?3, 1, ?4, ?5) ON CONFLICT DO UPDATE "
                "SET asked = asked + 1, answered = answered + ?4, unfamiliar = unfamiliar + ?5",
                [
                    (one.digest, level_of(one.accuracy or 0), one.time // HOUR, not one.reason, bool(one.unfamiliar))
                    for one in counted
                ],
            )
            if limits:
                database.execute("INSERT OR REPLACE INTO limits VALUES (1, ?, ?)", limits)
            _trim(database)

    def recorded(self, verifier: str | None = None, since: float | None = None) -> Iterator[Recorded]:
        """Oldest first, a page at a time, so that a slow reader never holds up recording."""
        after = 0
        while True:
            with self.opened() as database:
                rows = database.execute(
                    "SELECT number, id, time, mode, input, answer, verifier, feedback, label, source FROM answers "
                    "LEFT JOIN labels USING (id) WHERE number > ?1 AND (?2 IS NULL OR verifier = ?2) AND +time >= ?3 "
                    "ORDER BY number LIMIT 500",
                    (after, verifier, since or 0),
                ).fetchall()
            if not rows:
                break
            after = rows[-1]["number"]
            yield from map(_recorded, rows)
        if not after:
            whose = f" for the verifier {verifier}" if verifier else ""
            raise InvalidInput(f"No traffic is recorded{whose}{' in that time' if since else ''}: serve with --record")

    def details(self, answer_id: str) -> dict[str, Any]:
        """All that is kept of one answer."""
        with self.opened() as database:
            row = database.execute("SELECT * FROM answers WHERE id = ?", (answer_id,)).fetchone()
        if row is None:
            raise _not_recorded(answer_id)
        states: dict[str, NDArray[np.float32]] = load(row["states"]) if row["states"] else {}
        return {
            "answer_id": answer_id,
            **{name: row[name] for name in ("time", "mode", "verifier", "version", "answer", "confidence", "reason")},
            **{name: json.loads(row[name]) for name in ("input", "candidates")},
            "accuracy": row["level"] or None,
            "feedback": row["feedback"],
            "states": {layer: each.tolist() for layer, each in states.items()},
        }

    def set_feedback(self, answer_id: str, label: int | None) -> None:
        with self.opened(to_write=self.path.exists()) as database:
            if not database.execute("UPDATE answers SET feedback = ? WHERE id = ?", (label, answer_id)).rowcount:
                raise _not_recorded(answer_id)

    def delete(self, answer_id: str | None = None, verifier: str | None = None, before: float | None = None) -> int:
        """Those that meet every condition given. Labels, which hold no text, stay, and so do their findings."""
        with self.opened(to_write=self.path.exists()) as database:
            deleted = database.execute(
                "DELETE FROM answers WHERE (?1 IS NULL OR id = ?1) AND (?2 IS NULL OR verifier = ?2) "
                "AND (?3 IS NULL OR time < ?3)",
                (answer_id, verifier, before),
            ).rowcount
        if answer_id and not deleted:
            raise _not_recorded(answer_id)
        return deleted

    def describe(self) -> dict[str, Any]:
        with self.opened() as database:
            whole = database.execute(
                "SELECT count(*) answers, count(feedback) feedback, min(time) oldest, max(time) newest FROM answers"
            ).fetchone()
            names = database.execute("SELECT verifier, count(*) FROM answers WHERE verifier NOT NULL GROUP BY 1")
            size = self.path.stat().st_size if self.path.exists() else 0
            return {**whole, "bytes": size, "verifiers": dict(map(tuple, names))}


def _trim(database: sqlite3.Connection) -> None:
    def used() -> int:
        pages, free, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * size)

    now = time.time()
    database.execute("DELETE FROM counts WHERE hour < ?", ((now - _COUNTS_DAYS * DAY) // HOUR,))
    if limits := database.execute("SELECT bytes, seconds FROM limits").fetchone():
        database.execute("DELETE FROM answers WHERE time < ?", (now - limits["seconds"],))
        oldest = "DELETE FROM answers WHERE number = (SELECT min(number) FROM answers)"
        while used() > limits["bytes"] and database.execute(oldest).rowcount:
            pass


def _recorded(row: sqlite3.Row) -> Recorded:
    """A review's label outranks a volunteered one."""
    label, source = row["label"], row["source"] and row["source"].partition(" ")[0]
    if label is None:
        label, source = row["feedback"], None if row["feedback"] is None else "feedback"
    given = json.loads(row["input"])
    return Recorded(row["id"], row["time"], row["mode"], given, row["answer"], row["verifier"], label, source)


def _not_recorded(answer_id: str) -> NotFound:
    return NotFound(f"No recorded answer has the id {answer_id!r:.80}. It may have aged out, or been deleted")
