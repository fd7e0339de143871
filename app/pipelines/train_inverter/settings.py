"""Settings of `train-inverter`."""

from pathlib import Path

from pydantic import Field

from ...api.schemas import Integer, Number
from ...core.errors import InvalidInput
from ...training.config import TrainingSettings
from ..context import Context
from ..job_settings import InputPath, JobSettings, ModelName, OutputPath


class TrainInverterSettings(TrainingSettings, JobSettings):
    dataset: InputPath = Field(description="The .pt file of books, as embed-books writes it.")
    output: OutputPath = Field(description="The folder for the inverter, its report and its checkpoints.")
    val_split: Number = Field(
        0.01, ge=0, lt=0.5, description="The share of books held out for validation, and again for the test."
    )
    max_seq_len: Integer | None = Field(
        None, ge=1, le=256, description="How many last tokens to recover. Default: the dataset's chunk size, or 32."
    )
    tokenizer: ModelName | None = Field(None, description="Needed for a dataset that embed-books did not write.")
    width: Integer = Field(192, ge=32, le=2048, multiple_of=32, description="The inverter's own width.")
    num_layers: Integer = Field(2, ge=1, le=32, description="Its transformer layers.")
    batch_size: Integer = Field(256, ge=1, description="Examples per step and process.")
    learning_rate: Number = Field(3e-3, gt=0, description="AdamW's peak rate.")

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output]

    def check(self, context: Context) -> None:
        if not self.dataset.is_file():
            raise InvalidInput(f"dataset must name the .pt file, and {self.dataset} is a folder")
        if self.output.is_file():
            raise InvalidInput(f"output must name a folder, and {self.output} is a file")
