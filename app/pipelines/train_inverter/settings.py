"""Settings of `train-inverter`."""

from pathlib import Path

from pydantic import Field

from ...core.errors import InvalidInput
from ...inverter.options import InverterOptions
from ..context import Context
from ..job_settings import InputPath, JobSettings, ModelName, OutputPath


class TrainInverterSettings(JobSettings, InverterOptions):
    dataset: InputPath = Field(description="The .pt file of books, as embed-books writes it.")
    output: OutputPath = Field(description="The folder for the inverter, its report and its checkpoints.")
    tokenizer: ModelName | None = Field(None, description="Needed for a dataset that embed-books did not write.")

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output]

    def check(self, context: Context) -> None:
        if not self.dataset.is_file():
            raise InvalidInput(f"dataset must name the .pt file, and {self.dataset} is a folder")
        if self.output.is_file():
            raise InvalidInput(f"output must name a folder, and {self.output} is a file")
