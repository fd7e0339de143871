from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from ...core.errors import InvalidInput
from ...core.strict import Integer, Number
from ...store.states import StateStore, common_layers
from ...training.config import TrainingSettings
from ...verifier.verifier import Verifier
from ...verifier.versions import FOLDER, Verifiers, check_name
from ..context import Context
from ..job_settings import InputPath, JobSettings


class TrainVerifierSettings(TrainingSettings, JobSettings):
    store: list[InputPath] = Field(min_length=1, description="A state store, or several of one model.")
    name: Annotated[str, AfterValidator(check_name)] = Field(description="What requests will call the verifier.")
    val_split: Number = Field(0.15, gt=0, le=0.4, description="The share of groups that choices are made on.")
    test_split: Number = Field(0.15, gt=0, le=0.4, description="The share of groups that the report is about.")
    calibration_split: Number = Field(
        0.2, ge=0, le=0.4, description="The share of groups that the accuracy of answer mode is calibrated on."
    )
    budget: Number | None = Field(
        None, ge=1, description="The most samples per question, on average. Default: as many as make answers better."
    )
    recalibrate: bool = Field(
        False, description="Keep the live version's heads, and calibrate them on these stores and in their precision."
    )
    overwrite: bool = Field(False, description="Changes nothing: training always adds a version, and keeps the old.")
    batch_size: Integer = Field(64, ge=1, description="Examples per step and process.")
    learning_rate: Number = Field(3e-3, gt=0, description="AdamW's peak rate.")

    @field_validator("store", mode="before")
    @classmethod
    def _one_store_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | Path) else value

    def folder(self, data_dir: Path) -> Path:
        return data_dir.absolute() / FOLDER / self.name

    def output_paths(self, data_dir: Path) -> list[Path]:
        """What stays of a run is a new version, which is in nobody's way."""
        return []

    def claimed_paths(self, data_dir: Path) -> list[Path]:
        return [self.folder(data_dir) / "checkpoints"]

    def live(self, data_dir: Path) -> Verifier:
        verifier = Verifiers(data_dir / FOLDER).get(self.name)
        if not (verifier.mode and verifier.seen):
            cause = "does not say which questions trained it" if verifier.mode else "makes no decisions"
            raise InvalidInput(f"{self.name} {cause}, so it cannot be calibrated again: train it anew", "recalibrate")
        return verifier

    def check(self, context: Context) -> None:
        common_layers([StateStore(path) for path in self.store])
        if self.recalibrate:
            self.live(context.data_dir)
