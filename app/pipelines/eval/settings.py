"""Settings of `eval`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, ValidationInfo, field_validator

from ...core.errors import Conflict, InvalidInput
from ...core.files import MANIFEST
from ...harnesses.options import REPORT, SAMPLES, EvalOptions, holds_evaluation
from ...store.states import Manifest
from ..context import Context
from ..job_settings import InputPath, JobSettings, OutputPath, placed_by


class EvalSettings(EvalOptions, JobSettings):
    model_config = ConfigDict(json_schema_extra={"leading": ["tasks", "output", "limit", "num_fewshot", "layers"]})

    tasks: list[Annotated[str, placed_by("task")]] = EvalOptions.model_fields["tasks"]  # type: ignore[assignment]
    output: OutputPath = EvalOptions.model_fields["output"]  # type: ignore[assignment]
    include_path: InputPath | None = EvalOptions.model_fields["include_path"]  # type: ignore[assignment]

    @field_validator("include_path", "metadata", "confirm_run_unsafe_code")
    @classmethod
    def _may_run_code(cls, value: Any, info: ValidationInfo) -> Any:
        if value and info.context:
            info.context.allow_code()
        return value

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output]

    def check(self, context: Context) -> None:
        if not find_spec("lm_eval"):
            raise InvalidInput('eval needs lm-eval: in the project\'s folder, run pip install ".[eval]"')
        if self.output.is_file():
            raise InvalidInput(f"output must name a folder, and {self.output} is a file")
        if (self.output / MANIFEST).exists():
            # The writer would refuse another format's folder too, but only after the run.
            stored = Manifest.read(self.output).settings
            if not self.overwrite and stored != self.stored():
                raise Conflict(f"{self.output} was made with other settings: set overwrite to replace it")
        in_the_way = [self.output / name for name in (REPORT, SAMPLES) if (self.output / name).exists()]
        if in_the_way and not holds_evaluation(self.output):
            raise Conflict(f"{in_the_way[0]} is in the way, and is not part of an evaluation")
