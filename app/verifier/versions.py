"""The verifiers of a data directory, by name, and the versions of each.

`<name>/versions/<n>/` keeps each version whole. `<name>/` itself holds a copy of the live one and its report.
"""

import filecmp
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..core.errors import InvalidInput, NotFound
from ..core.files import atomic_path, atomic_write, make_folder
from .verifier import WEIGHTS, Verifier

FOLDER, VERSIONS = "verifiers", "versions"
LIVE_FILES = (WEIGHTS, "report.json", "report.html")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name!a:.80} is no verifier name: use 1 to 64 letters, digits, '.', '_' or '-', from a letter or digit on"
        )
    return name


class Versions:
    """Of one name. A live file that none of them holds, as a release or `Verifier.save` leaves it, is the newest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def live(self) -> int | None:
        if not (served := self.folder / WEIGHTS).is_file():
            return None
        kept = self._kept()
        same = (each for each in kept[::-1] if filecmp.cmp(served, self._place(each) / WEIGHTS, shallow=False))
        return next(same, max(kept, default=0) + 1)

    def numbers(self) -> list[int]:
        return sorted({*self._kept(), self.live or 0} - {0})

    def path(self, number: int) -> Path:
        """The folder of its file and its report."""
        if number in self._kept():
            return self._place(number)
        if number == self.live:
            return self.folder
        there = ", ".join(map(str, self.numbers())) or "none"
        raise NotFound(f"The verifier {self.folder.name} has no version {number}; there are: {there}")

    def load(self, number: int) -> Verifier:
        return replace(Verifier.load(self.path(number)), version=number)

    def describe(self) -> list[dict[str, Any]]:
        live, described = self.live, []
        for number in self.numbers():
            written = (self.path(number) / WEIGHTS).stat().st_mtime
            about: dict[str, Any] = {"version": number, "live": number == live, "time": written}
            try:
                whole = self.load(number).describe()
                about |= {name: whole[name] for name in ("dtype", "mode", "accuracies", "quality")}
            except InvalidInput as error:
                about["error"] = str(error)
            described.append(about)
        return described

    def add(self, verifier: Verifier, files: Mapping[str, bytes]) -> int:
        """As the newest, which is not live yet."""
        with self._lock():
            self._keep_live()
            number = max(self._kept(), default=0) + 1
            self._write(number, {**files, WEIGHTS: replace(verifier, version=number).to_bytes()})
        return number

    def promote(self, number: int) -> None:
        """All is written before anything is renamed, and what a server reads is renamed last."""
        self.load(number)  # a damaged one never goes live
        with self._lock(), ExitStack() as renames:
            self._keep_live()
            for name in LIVE_FILES:
                if (source := self._place(number) / name).is_file():
                    shutil.copyfile(source, renames.enter_context(atomic_path(self.folder / name)))
                else:
                    renames.callback((self.folder / name).unlink, missing_ok=True)

    def _lock(self) -> FileLock:
        make_folder(self.folder / VERSIONS)
        return FileLock(self.folder / VERSIONS / ".lock", mode=0o600)

    def _place(self, number: int) -> Path:
        return self.folder / VERSIONS / str(number)

    def _kept(self) -> list[int]:
        names = (path.parent.name for path in (self.folder / VERSIONS).glob(f"*/{WEIGHTS}"))
        return sorted(int(name) for name in names if re.fullmatch(r"[1-9][0-9]*", name))

    def _keep_live(self) -> None:
        if (live := self.live) and live not in self._kept():
            present = (path for name in LIVE_FILES[::-1] if (path := self.folder / name).is_file())
            self._write(live, {path.name: path.read_bytes() for path in present})

    def _write(self, number: int, files: Mapping[str, bytes]) -> None:
        """A version exists once its weights do, so they come last."""
        for name, content in files.items():
            with atomic_write(self._place(number) / name) as file:
                file.write(content)


class Verifiers:
    """Each is read again whenever its file was replaced. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: dict[str, tuple[tuple[int, ...], Verifier]] = {}

    def names(self) -> list[str]:
        return sorted(
            path.parent.name for path in self.folder.glob(f"*/{WEIGHTS}") if _NAME.fullmatch(path.parent.name)
        )

    def versions(self, name: str) -> Versions:
        return Versions(self.folder / check_name(name))

    def folder_of(self, name: str, version: int) -> Path:
        return self.versions(name).path(version)

    def get(self, name: str, version: int | None = None) -> Verifier:
        """The live version, unless another is named."""
        versions = self.versions(name)
        try:
            status = (versions.folder / WEIGHTS).stat()
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"No verifier is named {name}; there are: {', '.join(self.names()) or 'none'}") from None
        if version is not None:
            return versions.load(version)
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        loaded = self._loaded.get(name)
        if loaded is None or loaded[0] != stamp:
            loaded = self._loaded[name] = (stamp, versions.load(versions.live or 1))
        return loaded[1]
