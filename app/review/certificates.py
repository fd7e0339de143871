"""Which levels a verifier may serve: those of its calibration and of its reviews, less those that an audit broke.

They are kept in `verifiers/NAME/certificates.json`, by each version's digest, so that serving needs no other file.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from ..core.errors import InvalidInput
from ..core.files import read_manifest, write_manifest
from ..verifier.verifier import Verifier
from .traffic import level_of

FILE, FORMAT, VERSION = "certificates.json", "lasttoken certificates", 1


class Certificate(BaseModel):
    accuracy: float
    threshold: float | None = Field(description="Null once a label that it rested on was taken back.")
    coverage: float
    labelled: int
    right: int
    judged_by: list[str]
    review: float = Field(description="When its review was opened.")
    time: float


class Withdrawal(BaseModel):
    """It ends every promise of this level or a higher one that was made before it."""

    accuracy: float
    audit: float = Field(description="When the certificate that was audited was given; 0 for a calibration.")
    changed: float = Field(description="About when the answers got worse.")
    time: float


class Promises(BaseModel):
    """Of one version."""

    certified: list[Certificate] = []
    withdrawn: list[Withdrawal] = []
    awaited: list[float] = Field([], description="In use when it went live without them. They abstain meanwhile.")

    def withdrawn_at(self, accuracy: float) -> float:
        return max((each.time for each in self.withdrawn if each.accuracy <= accuracy), default=0)

    def is_valid(self, certificate: Certificate) -> bool:
        return certificate.threshold is not None and certificate.time > self.withdrawn_at(certificate.accuracy)

    def source(self, verifier: Verifier, accuracy: float) -> tuple[float | None, float] | None:
        """The threshold, which is None once withdrawn, and when it was certified. None where it never was.

        The choice never looks at the thresholds: taking the most generous of several would add up their risks.
        """
        guarantee = verifier.guarantee
        calibrated = guarantee is not None and any(cut.bound >= accuracy for cut in guarantee.cuts)
        if guarantee and calibrated and not self.withdrawn_at(accuracy):
            return guarantee.cut(accuracy).threshold, 0
        enough = [each for each in self.certified if each.accuracy >= accuracy]
        if valid := list(filter(self.is_valid, enough)):
            nearest = min(valid, key=lambda each: each.accuracy)
            return nearest.threshold, nearest.time
        is_owed = enough or calibrated or level_of(accuracy) in self.awaited
        return (None, max((each.time for each in enough), default=0)) if is_owed else None


class _File(BaseModel):
    versions: dict[str, Promises] = {}


class Certificates:
    """A file is read again whenever it was replaced. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaded: dict[str, tuple[tuple[int, ...], _File]] = {}

    def threshold(self, name: str, verifier: Verifier, accuracy: float) -> float | None:
        """The least confidence that is answered, or None while the level is withdrawn."""
        promises = self.promises(name, verifier)
        if source := promises.source(verifier, accuracy):
            return source[0]
        review = f"`lasttoken review {name} --accuracy {accuracy:g}`, or the console's Review, can certify a level"
        if best := max((each.accuracy for each in promises.certified if promises.is_valid(each)), default=0):
            cause = f"{accuracy:g} cannot be promised: its reviews have certified at most {best:g}"
        else:
            cause = f"{accuracy:g} cannot be promised: {name} offers no level yet"
        if verifier.guarantee and verifier.guarantee.questions and verifier.guarantee.best >= best:
            verifier.guarantee.cut(accuracy)  # raises, with what more questions could do
        raise InvalidInput(f"{cause}. {review}", "parameters.accuracy")

    def offers(self, name: str, verifier: Verifier) -> list[dict[str, Any]]:
        promises = self.promises(name, verifier)
        calibrated = verifier.describe()["accuracies"]
        offers: dict[float, dict[str, Any]] = {
            each.accuracy: each.model_dump(include={"accuracy", "coverage", "labelled", "judged_by"})
            for each in filter(promises.is_valid, promises.certified)
        }
        offers |= {each["accuracy"]: each for each in calibrated if not promises.withdrawn_at(each["accuracy"])}
        return [offers[accuracy] for accuracy in sorted(offers)]

    def missing(self, name: str, verifier: Verifier, levels: list[float]) -> list[float]:
        """Those that it does not offer."""
        promises = self.promises(name, verifier)
        return [level for level in levels if (promises.source(verifier, level) or [None])[0] is None]

    def promises(self, name: str, verifier: Verifier) -> Promises:
        return self._read(name).versions.get(verifier.digest) or Promises()

    def changed_at(self, name: str) -> float:
        """When traffic last changed enough to break a level, of any version; 0 if it never has."""
        return max((each.changed for own in self._read(name).versions.values() for each in own.withdrawn), default=0)

    def save(self, name: str, verifier: Verifier, promises: Promises) -> None:
        """One writer at a time, which the desk's transaction ensures."""
        content = _File(versions=self._read(name).versions | {verifier.digest: promises})
        write_manifest(self._folder / name / FILE, FORMAT, VERSION, content.model_dump())

    def _read(self, name: str) -> _File:
        path = self._folder / name / FILE
        try:
            status = path.stat()
        except FileNotFoundError:
            return _File()
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        loaded = self._loaded.get(name)
        if loaded is None or loaded[0] != stamp:
            try:
                loaded = self._loaded[name] = stamp, _File.model_validate(read_manifest(path, FORMAT, VERSION))
            except ValidationError:
                raise InvalidInput(f"{path} is damaged, so no level of {name} can be trusted: restore it") from None
        return loaded[1]
