"""A job's paths are confined before it is queued, and again before each run, since files change meanwhile."""

from typing import Any

from ..pipelines.context import Context
from ..pipelines.job_settings import JobSettings
from ..pipelines.kinds import Kind
from .confinement import ConfinedPaths


def confine(kind: Kind, values: Any, context: Context) -> JobSettings:
    paths = ConfinedPaths(context.settings)
    settings = kind.parse(values, paths)
    for path in settings.claimed_paths(paths.data_dir):
        paths.writable(path)
    return settings
