"""Settings of `answer`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator

from ...core.errors import InvalidInput
from ...core.strict import FilledText, Integer, Number, Seed
from ...data.dataset import TableSettings
from ...upstream.client import upstream
from ...verifier.versions import FOLDER, Verifiers, check_name
from ..context import Context
from ..job_settings import InputPath, JobSettings, OutputPath


class AnswerSettings(TableSettings, JobSettings):
    model_config = ConfigDict(json_schema_extra={"leading": ["input_file", "verifier", "accuracy", "output"]})

    input_file: InputPath = Field(description="A table with the column question, or a .txt file with one a line.")
    output: OutputPath | None = Field(None, description="The JSONL file to write. A command prints them without it.")
    verifier: Annotated[str, AfterValidator(check_name)] = Field(description="A trained verifier's name.")
    mode: Literal["answer", "check"] = Field("answer", description="check accepts or flags the column answer.")
    accuracy: Number | None = Field(None, gt=0, le=1, description="Abstain, so that this share of answers is right.")
    n: Integer | None = Field(None, ge=1, description="The most samples per question. Default: the calibrated one.")
    fallback: FilledText | None = Field(None, description="The upstream that is asked after an abstention.")
    seed: Seed = Field(0, description="With the question's number, it fixes each sample.")

    @field_validator("output")
    @classmethod
    def _a_job_prints_nothing(cls, output: Path | None, info: ValidationInfo) -> Path | None:
        if output is None and info.context and not info.context.is_local:
            raise ValueError("name the file to write, such as answers.jsonl")
        return output

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output] if self.output else []

    def input_paths(self, data_dir: Path) -> list[Path]:
        return [data_dir / FOLDER / self.verifier]

    def check(self, context: Context) -> None:
        if context.resume and not self.output:
            raise InvalidInput("resume needs output: answers that were printed are not kept")
        if self.output and (self.output.is_dir() or self.output.resolve() == self.input_file.resolve()):
            raise InvalidInput(f"output must name a file of its own, and {self.output} is a folder or the input")
        if self.mode == "check" and (unused := [name for name in ("n", "fallback") if getattr(self, name)]):
            raise InvalidInput("has no part in check mode, which generates nothing", unused[0])
        if not context.url:
            Verifiers(context.data_dir / FOLDER).get(self.verifier)
            if self.fallback:
                upstream(self.fallback, context.settings, "fallback")
