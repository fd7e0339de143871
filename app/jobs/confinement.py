"""Keeps paths that arrive over HTTP inside the data directory and the folders that the operator listed."""

import os
import re
from pathlib import Path

from ..core.errors import InvalidInput
from ..core.files import find_files, relative_to
from ..core.settings import Settings
from ..pipelines.ownership.owners import is_the_servers
from ..pipelines.paths import Paths

MAX_PATH_BYTES = 2048
MAX_NAME_BYTES = 200
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TASK_NAME = re.compile(r"\w[\w .()+-]*")


class ConfinedPaths(Paths):
    """Relative to the data directory, and judged with links resolved."""

    is_local = False

    def __init__(self, settings: Settings) -> None:
        self.data_dir = settings.data_dir.resolve()
        self._roots = [self.data_dir, *(folder.resolve() for folder in settings.allowed_dirs)]
        self._settings = settings

    def place(self, path: Path) -> Path:
        spelt = os.fsencode(path)
        if b"\0" in spelt or len(spelt) > MAX_PATH_BYTES or max(map(len, spelt.split(b"/"))) > MAX_NAME_BYTES:
            raise InvalidInput(f"A path has no NUL, at most {MAX_PATH_BYTES} bytes, and {MAX_NAME_BYTES} in each name")
        real = Path(os.path.realpath(self.data_dir / path))
        if not any(real.is_relative_to(root) for root in self._roots):
            raise InvalidInput(f"{self.show(path)} leads outside the data directory and the server's allowed_dirs")
        if self.is_private(real):
            raise InvalidInput(f"{self.show(real)} is the server's own: choose another name")
        # The last name stays as given, since a link's own suffix tells the file's format.
        given = self.data_dir / path
        return self.place(given.parent) / given.name if given.is_symlink() and real.is_file() else real

    def existing(self, path: Path) -> Path:
        return self._with_contents(super().existing(path))

    def matching(self, pattern: Path) -> Path:
        placed = self.place(pattern)
        for file in find_files(placed):
            self.place(file)
        return placed

    def writable(self, path: Path) -> Path:
        placed = self.place(path)
        # Names are derived from an output's by adding to it, which would put them beside a root, not in it.
        if placed in self._roots:
            raise InvalidInput(f"{path} is a whole folder of the server's: name something inside it")
        self.require_shown(placed)
        return self._with_contents(placed)

    def require_shown(self, path: Path) -> None:
        """Hidden names are those of unfinished work, which the library does not list."""
        root = max((root for root in self._roots if path.is_relative_to(root)), key=lambda root: len(root.parts))
        if hidden := [name for name in path.relative_to(root).parts if name.startswith(".")]:
            raise InvalidInput(f"{hidden[0]} starts with a dot, which would hide it from the library: rename it")

    def model(self, name: str) -> str:
        if name == self._settings.model:
            return name
        placed = self.place(Path(name))
        if placed in self._roots:
            raise InvalidInput(f"{name!r} is the server's data, not a model: give a Hub id or a model's folder")
        # transformers prefers a folder in the working directory to the Hub.
        if _HUB_ID.fullmatch(name) and not placed.exists() and not Path(name).exists():
            return name
        return str(self.existing(Path(name)))

    def dataset(self, name: str) -> str:
        """A local folder's description may name files anywhere, and `datasets` prefers such a folder to the Hub."""
        if not (_HUB_ID.fullmatch(name) and "/" in name) or Path(name).exists():
            raise InvalidInput(
                f"{name!r:.80} is no Hub id, as in owner/name. For a file, upload it and name it as input_file"
            )
        return name

    def task(self, name: str) -> str:
        """One of lm-eval's own, since a task file is code. lm-eval looks for one in the working directory too."""
        if _TASK_NAME.fullmatch(name) and not name.endswith((".yaml", ".yml")) and not Path(name).is_file():
            return name
        self.allow_code()
        return str(self.existing(Path(name)))

    def allow_code(self) -> None:
        if not self._settings.trust_remote_code:
            raise InvalidInput("this can run code on the server: use the command, or serve with --trust-remote-code")

    def is_private(self, path: Path) -> bool:
        return is_the_servers(path, self.data_dir)

    def shorten(self, message: str) -> str:
        return relative_to(self.data_dir, message)

    def show(self, path: Path) -> str:
        return str(path.relative_to(self.data_dir) if path.is_relative_to(self.data_dir) else path)

    def _with_contents(self, path: Path) -> Path:
        """Checks everything under a folder, which may hold links that lead out."""
        seen = set()
        for folder, folders, files in os.walk(path, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                folders.clear()
                continue
            seen.add(real)
            for name in folders + files:
                self.place(Path(folder, name))
        return path
