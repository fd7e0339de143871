"""What to label next for a level, and what the labels so far come to. The routes and the command both use it."""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from ..core.errors import Conflict, InvalidInput, LasttokenError, NotFound
from ..verifier.verifier import Verifier
from ..verifier.versions import FOLDER, Verifiers
from . import audits
from .audits import Audit, Draws, Point, Unfamiliar
from .betting import lower_bound
from .certificates import Certificate, Certificates, Promises, Withdrawal
from .pool import Item, ReviewPool
from .sequence import Entry, ReviewProgress, fewest_questions, most_labels, progress
from .traffic import Traffic, level_of

Mark = Literal[0, 1, "skip"] | None
"""Right, wrong, cannot tell, or no label any more."""

LOWEST, HIGHEST = 0.05, 0.999
PERSON = "person"
_USUALLY_UNFAMILIAR = 0.02  # for a verifier that does not say


class Review(BaseModel):
    state: Literal["needs_questions", "labelling", "out_of_reach", "on_offer"]
    message: str = Field(description="Where it stands and what to do next, for a person.")
    items: list[Item] = Field([], description="To be judged in this order. On offer, they are the audit's.")
    accuracy: float
    version: int
    withdrawn: bool = False
    labelled: int = 0
    needed: int = Field(0, description="How many more labels the level is likely to take.")
    coverage: float | None = Field(None, description="The share of questions that the labels so far let it answer.")
    audit: Audit | None = None


class History(BaseModel):
    levels: dict[float, list[Point]] = Field(description="By accuracy. 0 is for requests that asked for none.")
    unfamiliar: Unfamiliar


@dataclass(frozen=True)
class _Opened:
    """A review, whose pool is fixed so that new traffic cannot move its counts."""

    level: float
    time: float
    entries: list[Entry]
    finished: bool
    progress: ReviewProgress
    judged_by: list[str]

    @property
    def is_over(self) -> bool:
        return not self.progress.wanted or (self.finished and self.progress.passed is not None)


class Desk:
    """Safe to share between threads, and with other processes on the same data directory."""

    def __init__(self, data_dir: Path) -> None:
        self.traffic = Traffic(data_dir)
        self._verifiers = Verifiers(data_dir / FOLDER)
        self._certificates = Certificates(data_dir / FOLDER)

    def review(
        self, name: str, accuracy: float, version: int | None = None, limit: int = 20, widen: bool = False
    ) -> Review:
        """`widen` reviews a level that is on offer only through a higher one's certificate."""
        level, verifier = self._subject(name, accuracy, version)
        with self.traffic.opened(to_write=True) as database:
            folder = self._verifiers.folder_of(name, verifier.version)
            pool = ReviewPool(database, name, verifier, folder, self._certificates.changed_at(name))
            promises = self._certificates.promises(name, verifier)
            threshold, since = promises.source(verifier, level) or (None, None)
            is_own = since == 0 or any(each.accuracy == level and each.time == since for each in promises.certified)
            opened = _opened(database, verifier, level, promises)
            about: dict[str, Any] = {"accuracy": level, "version": verifier.version}
            if threshold is not None and (is_own or not (widen or (opened and not opened.is_over))):
                return self._auditing(name, pool, promises, level, limit)
            if since is not None:
                about |= {"withdrawn": threshold is None, "audit": _audit(database, verifier, level, promises)}
            opened, items, questions = _current(pool, opened, level, promises, limit)
            if opened and opened.is_over and opened.progress.passed:  # on labels that were given for another level
                self._settle(database, name, verifier)
                return self._auditing(name, pool, self._certificates.promises(name, verifier), level, limit)
        return _standing(name, opened, items, questions, about, verifier.digest == self._verifiers.get(name).digest)

    def label(self, name: str, marks: Mapping[str, Mark], source: str = PERSON) -> None:
        """All or none. Certificates and withdrawals follow at once."""
        verifiers = self._versions(name)
        with self.traffic.opened(to_write=True) as database:
            owned = {each: _ids(database, each).intersection(marks) for each in verifiers}
            for id in marks.keys() - set().union(*owned.values()):
                if not database.execute("SELECT 1 FROM answers WHERE id = ? AND verifier = ?", (id, name)).fetchone():
                    raise NotFound(f"{name} has no answer with the id {id!r:.80}, so no label was kept", "labels")
            for id, mark in marks.items():
                database.execute("DELETE FROM labels WHERE id = ?", (id,))
                if mark is not None:
                    database.execute(
                        "INSERT INTO labels VALUES (?, ?, ?)", (id, None if mark == "skip" else mark, source)
                    )
            for verifier in filter(owned.get, verifiers):
                self._settle(database, name, verifier)

    def finish(self, name: str, accuracy: float, version: int | None = None) -> None:
        """Takes the coverage that the labels so far support."""
        level, verifier = self._subject(name, accuracy, version)
        with self.traffic.opened(to_write=True) as database:
            opened = _opened(database, verifier, level, self._certificates.promises(name, verifier))
            if not (opened and opened.progress.passed):
                raise Conflict(f"The labels so far do not support {level:g} at any coverage: go on labelling", "finish")
            database.execute("UPDATE reviews SET finished = 1 WHERE digest = ? AND level = ?", (verifier.digest, level))
            self._settle(database, name, verifier)

    def promote(self, name: str, version: int) -> list[float]:
        """Gives the levels in use that it lacks. Until they are certified, they abstain rather than fail."""
        verifier = self._verifiers.get(name, version)
        if lacking := self._certificates.missing(name, verifier, self.levels_in_use(name)):
            with self.traffic.opened(to_write=True):
                promises = self._certificates.promises(name, verifier)
                awaited = sorted({*promises.awaited, *lacking})
                self._certificates.save(name, verifier, promises.model_copy(update={"awaited": awaited}))
        self._verifiers.versions(name).promote(version)
        return lacking

    def levels_in_use(self, name: str) -> list[float]:
        """Those that any version was lately asked for."""
        digests = [each.digest for each in self._versions(name)]
        with self.traffic.opened() as database:
            return audits.levels_in_use(database, digests)

    def audits(self, name: str) -> list[Audit]:
        """Of the live version."""
        verifier = self._verifiers.get(name)
        promises = self._certificates.promises(name, verifier)
        levels = sorted({*self.levels_in_use(name), *(each.accuracy for each in promises.withdrawn)})
        with self.traffic.opened() as database:
            return [_audit(database, verifier, level, promises) for level in levels if promises.source(verifier, level)]

    def unfamiliar(self, name: str) -> Unfamiliar:
        verifier = self._verifiers.get(name)
        usual = (verifier.quality or {}).get("unfamiliar", _USUALLY_UNFAMILIAR)
        with self.traffic.opened() as database:
            return audits.unfamiliar(database, verifier.digest, usual)

    def history(self, name: str) -> History:
        digests = [each.digest for each in self._versions(name)]
        with self.traffic.opened() as database:
            asked = "SELECT DISTINCT level FROM counts WHERE digest = ?"
            levels = sorted({level for digest in digests for (level,) in database.execute(asked, (digest,))})
            points = {level: audits.history(database, digests, level) for level in levels}
        return History(levels=points, unfamiliar=self.unfamiliar(name))

    def gauges(self) -> Iterator[tuple[str, str, dict[str, str], float]]:
        """For `/metrics`: a name, its help, labels and a value."""
        for name in self._verifiers.names():
            try:
                found, strange = self.audits(name), self.unfamiliar(name)
            except LasttokenError:  # /verifiers names the damage
                continue
            own = {"verifier": name}
            if strange.questions:
                yield "lasttoken_unfamiliar_share", "Of the latest questions.", own, strange.share
                yield "lasttoken_unfamiliar_rising", "1 while that is clearly above the usual.", own, strange.rising
            for each in found:
                labels = own | {"accuracy": f"{each.accuracy:g}"}
                yield "lasttoken_audit_labelled", "Labels in a level's audit.", labels, each.labelled
                yield "lasttoken_audit_right", "Those of them that say right.", labels, each.right
                for state in ("unknown", "holds", "broken"):
                    yield "lasttoken_audit_state", "1 for its state.", labels | {"state": state}, each.state == state

    def _versions(self, name: str) -> list[Verifier]:
        live = self._verifiers.get(name)
        others = []
        for number in self._verifiers.versions(name).numbers():
            with suppress(InvalidInput):  # a damaged one serves nothing, and must not block the rest
                others.append(self._verifiers.get(name, number))
        return list({each.digest: each for each in (*others, live)}.values())

    def _subject(self, name: str, accuracy: float, version: int | None) -> tuple[float, Verifier]:
        """By default the live version, or a newer one that waits because the live one cannot serve the level."""
        if not LOWEST <= accuracy <= HIGHEST:
            raise InvalidInput(f"must be from {LOWEST} to {HIGHEST}, such as 0.8 for 80%, not {accuracy:g}", "accuracy")
        level, verifier = level_of(accuracy), self._verifiers.get(name, version)
        source = self._certificates.promises(name, verifier).source(verifier, level)
        if version is None and (source is None or source[0] is None):
            verifier = max(self._versions(name), key=lambda each: each.version)
        if verifier.policy is None:
            raise InvalidInput(f"{name} neither answers questions nor checks answers, so it has no level to review")
        return level, verifier

    def _auditing(self, name: str, pool: ReviewPool, promises: Promises, level: float, limit: int) -> Review:
        verifier = pool.verifier
        _, since = promises.source(verifier, level) or (None, 0)
        items = pool.items(Draws(pool.database, verifier.digest, level, since).pending(limit))
        audit = _audit(pool.database, verifier, level, promises)
        offer = next((each for each in self._certificates.offers(name, verifier) if each["accuracy"] >= level), {})
        message = f"{level:g} is on offer"
        if "judged_by" in offer:
            message += f", as judged by {' and '.join(f'a {each}' for each in offer['judged_by'])}"
        message += f", and answers about {offer['coverage']:.0%} of questions. " if offer else ". "
        if verifier.digest != self._verifiers.get(name).digest:
            message += f"Promote version {verifier.version} to serve it."
        elif items:
            message += "These answers were drawn at random from those it gave. Labelling them audits the promise."
        else:
            message += "Answers that it gives while the server records will appear here, for the audit."
        return Review(
            state="on_offer",
            message=message,
            items=items,
            accuracy=level,
            version=verifier.version,
            labelled=offer.get("labelled", 0),
            coverage=offer.get("coverage"),
            audit=audit,
        )

    def _settle(self, database: sqlite3.Connection, name: str, verifier: Verifier) -> None:
        before = self._certificates.promises(name, verifier)
        promises, now = before.model_copy(deep=True), time.time()
        audited = database.execute("SELECT DISTINCT level, since FROM draws WHERE digest = ?", (verifier.digest,))
        for level, since in audited.fetchall():
            draws = Draws(database, verifier.digest, level, since)
            is_broken = draws.finding().state == "broken"
            known = [each for each in promises.withdrawn if (each.accuracy, each.audit) == (level, since)]
            if is_broken and not known:
                promises.withdrawn.append(Withdrawal(accuracy=level, audit=since, changed=draws.changed_at(), time=now))
            elif known and not is_broken:
                promises.withdrawn.remove(known[0])
        for (level,) in database.execute("SELECT level FROM reviews WHERE digest = ?", (verifier.digest,)).fetchall():
            if opened := _opened(database, verifier, level, promises):
                _certify(promises, opened, now)
        if promises != before:
            self._certificates.save(name, verifier, promises)


def _certify(promises: Promises, opened: _Opened, now: float) -> None:
    old = next((each for each in promises.certified if each.accuracy == opened.level), None)
    if not (opened.is_over and (passed := opened.progress.passed)):
        if old and old.review == opened.time:
            old.threshold = None
    elif not old or (old.review, old.threshold) != (opened.time, passed.threshold):
        new = Certificate(
            accuracy=opened.level, **vars(passed), judged_by=opened.judged_by, review=opened.time, time=now
        )
        promises.certified = [*(each for each in promises.certified if each is not old), new]


def _opened(database: sqlite3.Connection, verifier: Verifier, level: float, promises: Promises) -> _Opened | None:
    """One from before a withdrawal is about questions of the past. Only a lower level's certificate outlives that."""
    is_certified = any(each.accuracy == level for each in promises.certified)
    row = database.execute(
        "SELECT opened, pool, finished FROM reviews WHERE digest = ? AND level = ? AND opened > ?",
        (verifier.digest, level, promises.withdrawn_at(level if is_certified else HIGHEST)),
    ).fetchone()
    if row is None:
        return None
    labels = database.execute(
        "SELECT labels.id, label, source FROM json_each(?) JOIN labels ON labels.id = json_extract(value, '$[0]')",
        (row["pool"],),
    ).fetchall()
    entries = [Entry(*each) for each in json.loads(row["pool"])]
    made = progress(entries, level, {id: label == 1 for id, label, _ in labels})
    return _Opened(level, row["opened"], entries, bool(row["finished"]), made, sorted({each[2] for each in labels}))


def _current(
    pool: ReviewPool, opened: _Opened | None, level: float, promises: Promises, limit: int
) -> tuple[_Opened | None, list[Item], int]:
    """Opens another where the answers have been deleted, or a failed or untouched one would have twice as many.

    A look that asks for no items comes before labels are kept, so it leaves an unfinished one as it is.
    """
    is_whole = True
    if opened:
        items = pool.items(wanted := opened.progress.wanted[:limit])
        is_whole = len(items) == len(wanted)
        if is_whole and opened.progress.wanted and (opened.progress.labelled or not limit):
            return opened, items, len(opened.entries)
    entries = pool.entries(promises.withdrawn_at(level), has_fallen=bool(promises.withdrawn))
    if opened and is_whole and len(entries) < 2 * len(opened.entries):
        return opened, items, len(opened.entries)
    if len(entries) < fewest_questions(level):
        return None, [], len(entries)
    values = (pool.verifier.digest, level, time.time(), json.dumps(entries))
    pool.database.execute("INSERT OR REPLACE INTO reviews VALUES (?, ?, ?, ?, 0)", values)
    opened = _opened(pool.database, pool.verifier, level, promises)
    return opened, pool.items(opened.progress.wanted[:limit] if opened else []), len(entries)


def _standing(
    name: str, opened: _Opened | None, items: list[Item], questions: int, about: dict[str, Any], is_live: bool
) -> Review:
    level, version = about["accuracy"], about["version"]
    withdrawn = f"{level:g} is withdrawn until it is certified again, for {name} or a new version. "
    start = withdrawn if about.get("withdrawn") else ""
    waits = "" if is_live else f"Version {version} is not live. "
    if opened is None:
        message = (
            f"A review needs at least {fewest_questions(level)} questions that did not train the verifier, and does "
            f"best with 1,000. There are {questions}{' since the withdrawal' if start else ''}"
        )
        message += ": more come as it is asked, on a server with --record."
        message += "" if is_live else " So promote it, or collect more and train again."
        return Review(state="needs_questions", message=waits + start + message, **about)
    made = opened.progress
    about |= {"labelled": made.labelled, "needed": made.needed, "coverage": made.passed and made.passed.coverage}
    if not made.wanted:
        message = f"{level:g} is out of reach, after {made.labelled} labels. Try a lower level, or train a new version."
        if made.pool_is_short:
            message += f" More questions may help too: the review opens again at {2 * questions}."
        return Review(state="out_of_reach", message=waits + start + message, **about)
    message = f"About {made.needed} more labels are likely to be needed."
    if made.is_planning:
        message = (
            f"The first few labels show whether {level:g} is in reach. It takes at most {most_labels(level)} in all."
        )
    elif made.passed:
        message += (
            f" Finishing now would answer {made.passed.coverage:.0%} of questions, and more labels may add to that."
        )
    return Review(state="labelling", message=waits + start + message, items=items, **about)


def _audit(database: sqlite3.Connection, verifier: Verifier, level: float, promises: Promises) -> Audit:
    threshold, since = promises.source(verifier, level) or (None, 0)
    found = Draws(database, verifier.digest, level, since).finding()
    state = found.state if threshold is not None else "broken" if promises.withdrawn_at(level) else "unknown"
    bound = lower_bound(found.right, found.labelled)
    return Audit(accuracy=level, labelled=found.labelled, right=found.right, state=state, bound=bound)


def _ids(database: sqlite3.Connection, verifier: Verifier) -> set[str]:
    """Those that its reviews and audits have."""
    rows = database.execute(
        "SELECT json_extract(value, '$[0]') FROM reviews, json_each(pool) WHERE digest = ?1 "
        "UNION ALL SELECT id FROM draws WHERE digest = ?1",
        (verifier.digest,),
    )
    return {id for (id,) in rows}
