"""The checks that a job passes before it is queued, and again before each run, since files change meanwhile."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.errors import InvalidInput
from ..core.files import find_files
from ..core.settings import Settings
from ..pipelines.context import Context
from ..pipelines.job_settings import JobSettings
from ..pipelines.kinds import Kind
from .confinement import ConfinedPaths


def admit(kind: Kind, values: Any, context: Context) -> JobSettings:
    paths = ConfinedPaths(context.settings)
    settings = kind.parse(values, paths)
    for path in settings.output_paths(paths.data_dir):
        paths.writable(path)
    kind.check(settings, context)
    return settings


def paths_in_use(kind: Kind, values: Any, settings: Settings) -> list[Path]:
    """What a job reads or has written so far. Of one that has lost an input, the others still count."""
    paths = _NotedPaths(settings)
    with suppress(InvalidInput):
        parsed = kind.parse(values, paths)
        paths.noted += [*parsed.input_paths(paths.data_dir), *parsed.output_paths(paths.data_dir)]
    return [*paths.noted, *(path.resolve() for path in paths.noted)]


class _NotedPaths(ConfinedPaths):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.noted: list[Path] = []

    def existing(self, path: Path) -> Path:
        self.noted.append(placed := self.place(path))
        return placed

    def matching(self, pattern: Path) -> Path:
        self.noted += find_files(placed := self.place(pattern))
        return placed
