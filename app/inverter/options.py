"""What decides how an inverter is trained. Imports no torch."""

from pathlib import Path

from pydantic import Field

from ..core.strict import Integer, Number
from ..training.config import TrainingSettings


class InverterOptions(TrainingSettings):
    dataset: Path
    output: Path
    tokenizer: str | None = None
    overwrite: bool = False
    val_split: Number = Field(
        0.01, ge=0, lt=0.5, description="The share of books held out for validation, and again for the test."
    )
    max_seq_len: Integer | None = Field(
        None, ge=1, le=256, description="How many last tokens to recover. Default: the dataset's chunk size, or 32."
    )
    width: Integer = Field(192, ge=32, le=2048, multiple_of=32, description="The inverter's own width.")
    num_layers: Integer = Field(2, ge=1, le=32, description="Its transformer layers.")
    batch_size: Integer = Field(256, ge=1, description="Examples per step and process.")
    learning_rate: Number = Field(3e-3, gt=0, description="AdamW's peak rate.")
