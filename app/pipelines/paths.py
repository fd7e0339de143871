"""Where the paths in a job's settings point."""

import os
from pathlib import Path

from ..core.errors import InvalidInput
from ..core.files import find_files

_MOST_NOTED = 64


class Paths:
    """A local user's paths: relative to the working directory, and free to go anywhere."""

    is_local = True
    reads: list[Path]
    """What the settings that are being parsed name as inputs."""

    def note_read(self, placed: Path | str) -> None:
        """Of a glob its matches, or where they are many the folder that holds them."""
        if isinstance(placed, str):  # a model or a task, which is a path only if it was placed
            self.reads += [Path(placed)] if Path(placed).is_absolute() else []
        elif len(files := [placed] if placed.exists() else find_files(placed)) <= _MOST_NOTED:
            self.reads += files
        else:
            self.reads.append(Path(os.path.commonpath(files)))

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
