"""The base of each kind's settings, and the field types that mark its paths. Imports no torch."""

from abc import abstractmethod
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, ValidationInfo

from ..core.files import explaining_disk_errors
from ..core.strict import Strict
from .context import Context


def placed_by(rule: str) -> AfterValidator:
    """Hands the value to that method of the `paths.Paths` that `Kind.parse` validates with."""

    def place(value: object, info: ValidationInfo) -> object:
        with explaining_disk_errors():
            placed = getattr(info.context, rule)(value) if info.context else value
        if info.context and rule != "writable":
            info.context.note_read(placed)
        return placed

    return AfterValidator(place)


InputPath = Annotated[Path, placed_by("existing")]
"""A file or folder that must exist."""
InputPattern = Annotated[Path, placed_by("matching")]
"""A file, a folder or a glob, which `core.files.find_files` expands."""
OutputPath = Annotated[Path, placed_by("writable")]
ModelName = Annotated[str, Field(min_length=1), placed_by("model")]
"""A Hub id or a folder."""
DatasetName = Annotated[str, Field(min_length=1, max_length=1024), placed_by("dataset")]
"""A Hub id; for a local user, also a folder."""


class JobSettings(Strict):
    """Every setting that can name a file has one of the types above: that is what confines it over HTTP."""

    model_config = ConfigDict(validate_default=True, protected_namespaces=())

    overwrite: bool = Field(False, description="Replace an existing output.")
    _named_inputs: list[Path] = PrivateAttr([])

    @abstractmethod
    def output_paths(self, data_dir: Path) -> list[Path]:
        """What a run creates. Unless it resumes or may overwrite, it is refused when one of these exists."""

    def claimed_paths(self, data_dir: Path) -> list[Path]:
        """What no one else may read or change while it runs."""
        return self.output_paths(data_dir)

    def read_paths(self, data_dir: Path) -> list[Path]:
        return [*self._named_inputs, *self.input_paths(data_dir)]

    def input_paths(self, data_dir: Path) -> list[Path]:
        """What a run reads that no setting gives as a path. It cannot be deleted meanwhile."""
        return []

    def check(self, context: Context) -> None:
        """Raises `InvalidInput` for what can be seen cheaply, before the job is queued."""
