"""Where the paths in a job's settings point."""

import os
from pathlib import Path

from ..core.errors import InvalidInput
from ..core.files import find_files


class Paths:
    """A local user's paths: relative to the working directory, and free to go anywhere."""

    is_local = True

    def place(self, path: Path) -> Path:
        return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's own raises on "~notes.txt")

    def existing(self, path: Path) -> Path:
        placed = self.place(path)
        if not placed.exists():
            raise InvalidInput(f"{path} does not exist")
        return placed

    def matching(self, pattern: Path) -> Path:
        placed = self.place(pattern)
        find_files(placed)
        return placed

    def writable(self, path: Path) -> Path:
        return self.place(path)

    def model(self, name: str) -> str:
        return name

    def dataset(self, name: str) -> str:
        return name

    def task(self, name: str) -> str:
        return name

    def allow_code(self) -> None:
        """For a setting by which a job could run code, or read files that no path of its names."""
