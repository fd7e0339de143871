"""Watching a level that is served: random draws from the answers given, and counts of all decisions over time."""

import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from .betting import Finding, State, audit, fall_begins, lower_bound
from .traffic import DAY, HOUR

IN_USE_DAYS = 7
_RECENT = 100  # decisions, at least, in whole hours
_LEAST_RISE = 0.05
_SURPRISE = 0.001


class Audit(BaseModel):
    accuracy: float
    labelled: int
    right: int
    state: State
    bound: float = Field(description="What the labels show the accuracy to be at least, with 90% confidence.")


class Unfamiliar(BaseModel):
    questions: int = Field(description="The latest ones.")
    share: float
    usual: float
    rising: bool


class Point(BaseModel):
    time: float = Field(description="The start of an hour or a day, in seconds since 1970.")
    asked: int
    coverage: float
    unfamiliar: float
    labelled: int
    accuracy: float | None = Field(description="Of this period's answers that the audit labelled.")
    bound: float | None = Field(description="From all of that audit's labels so far.")


@dataclass(frozen=True)
class Draws:
    """Of one audit. A new certificate begins a new one."""

    database: sqlite3.Connection
    digest: str
    level: float
    since: float

    def finding(self) -> Finding:
        """Labels count in the order of the draw, up to the first gap, so nobody can choose which ones do."""
        rows = self._rows()
        gap = next((at for at, row in enumerate(rows) if not row["source"]), len(rows))
        return audit([row["label"] for row in rows[:gap]], self.level)

    def changed_at(self) -> float:
        """Of a broken audit: about when the answers got worse. The earliest few may be from before, by chance."""
        rows = self._rows()[: self.finding().labelled]
        times = sorted(row["time"] for row in rows[fall_begins([row["label"] for row in rows], self.level) :])
        return float(times[len(times) // 10])

    def pending(self, count: int) -> list[str]:
        """Answers since the last draw come first, so that a long past does not thin out a recent change."""
        key = (self.digest, self.level, self.since)
        self.database.execute(
            "DELETE FROM draws WHERE digest = ? AND level = ? AND since = ? "
            "AND id NOT IN (SELECT id FROM answers) AND id NOT IN (SELECT id FROM labels)",
            key,
        )
        rows = self._rows()
        waiting = [row["id"] for row in rows if not row["source"]]
        newest = self.database.execute("SELECT max(number) FROM answers").fetchone()[0]
        marks = sorted({0, *(row["newest"] for row in rows)}, reverse=True)
        while len(waiting) < count and marks:
            drawn = self.database.execute(
                "INSERT INTO draws SELECT NULL, digest, level, ?3, id, time, ?4 FROM answers WHERE digest = ?1 AND "
                "level = ?2 AND reason IS NULL AND time >= ?3 AND number > ?5 AND id NOT IN (SELECT id FROM draws) "
                "ORDER BY random() LIMIT ?6 RETURNING number, id",
                (*key, newest, marks.pop(0), count - len(waiting)),
            )
            waiting += [id for _, id in sorted(map(tuple, drawn))]
        return waiting[:count]

    def _rows(self) -> list[sqlite3.Row]:
        return self.database.execute(
            "SELECT id, time, newest, label, source FROM draws LEFT JOIN labels USING (id) "
            "WHERE digest = ? AND level = ? AND since = ? AND (source NOT NULL OR id IN (SELECT id FROM answers)) "
            "ORDER BY number",
            (self.digest, self.level, self.since),
        ).fetchall()


def levels_in_use(database: sqlite3.Connection, digests: Sequence[str]) -> list[float]:
    since = (time.time() - IN_USE_DAYS * DAY) // HOUR
    asked = "SELECT DISTINCT level FROM counts WHERE digest = ? AND level > 0 AND hour >= ?"
    return sorted({level for digest in digests for (level,) in database.execute(asked, (digest, since))})


def unfamiliar(database: sqlite3.Connection, digest: str, usual: float) -> Unfamiliar:
    """It is rising when it is clearly above twice the usual share. That needs no label."""
    from scipy.special import bdtrc  # slow to import, and a server's start would wait

    asked = flagged = 0
    hours = "SELECT sum(asked), sum(unfamiliar) FROM counts WHERE digest = ? GROUP BY hour ORDER BY hour DESC LIMIT ?"
    for more, more_flagged in database.execute(hours, (digest, _RECENT)).fetchall():
        if asked < _RECENT:
            asked, flagged = asked + more, flagged + more_flagged
    rising = flagged and bdtrc(flagged - 1, asked, min(1, max(_LEAST_RISE, 2 * usual))) < _SURPRISE
    return Unfamiliar(questions=asked, share=flagged / max(1, asked), usual=usual, rising=bool(rising))


def history(database: sqlite3.Connection, digests: Sequence[str], level: float) -> list[Point]:
    """Across versions: by the hour for up to three days, and else by the day."""
    counts, labels = (
        [row for digest in digests for row in database.execute(query, (digest, level))]
        for query in (
            "SELECT hour, asked, answered, unfamiliar FROM counts WHERE digest = ? AND level = ?",
            "SELECT time, digest, since, label FROM draws JOIN labels USING (id) WHERE digest = ? AND level = ?",
        )
    )
    hours = [row["hour"] for row in counts] or [0]
    step = HOUR if max(hours) - min(hours) <= 72 else DAY
    periods: dict[int, Counter[str]] = {}
    for row in counts:
        periods.setdefault(row["hour"] * HOUR // step, Counter()).update(dict(row))
    so_far: dict[tuple[str, float], Counter[str]] = {}
    totals: dict[int, tuple[int, int]] = {}
    for row in sorted(labels, key=lambda row: row["time"]):
        one, period = {"labelled": 1, "right": int(row["label"] == 1)}, int(row["time"] // step)
        (total := so_far.setdefault((row["digest"], row["since"]), Counter())).update(one)
        periods.get(period, Counter()).update(one)
        totals[period] = total["right"], total["labelled"]
    return [
        Point(
            time=period * step,
            asked=each["asked"],
            coverage=each["answered"] / each["asked"],
            unfamiliar=each["unfamiliar"] / each["asked"],
            labelled=each["labelled"],
            accuracy=each["right"] / each["labelled"] if each["labelled"] else None,
            bound=lower_bound(*totals[period]) if period in totals else None,
        )
        for period, each in sorted(periods.items())
    ]
