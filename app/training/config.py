"""The training loop's settings. Free of torch, since job settings include them."""

from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from ..core.strict import Integer, Number, Strict


class PDConfig(Strict):
    """How loss weights follow their terms."""

    thresholds: dict[str, Number] = Field({}, description="Per loss term; these override the module's own.")
    every_n_steps: Integer = Field(10, ge=1)
    min_weight: Number = Field(0.01, gt=0)
    max_weight: Number = Field(3, gt=0)
    max_total: Number = Field(8, gt=0, description="The most that all weights may sum to.")

    @model_validator(mode="after")
    def _bounds_in_order(self) -> Self:
        if self.min_weight > self.max_weight:
            raise ValueError(f"min_weight {self.min_weight} is above max_weight {self.max_weight}")
        return self


class TrainingSettings(Strict):
    """What a training job lets its user set."""

    model_config = ConfigDict(validate_assignment=True)

    num_epochs: Integer = Field(10, ge=1, description="Passes over the training data.")
    batch_size: Integer = Field(16, ge=1, description="Examples per step and process.")
    seed: Integer = Field(42, ge=0, lt=2**32, description="Fixes the order of examples and every random draw.")
    learning_rate: Number = Field(1e-3, gt=0, description="AdamW's peak rate.")
    weight_decay: Number = Field(0.01, ge=0, description="AdamW's decay.")
    max_grad_norm: Number = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    warmup_steps: Integer = Field(100, ge=0, description="The rate rises this long, then falls to a tenth.")
    log_every_n_steps: Integer = Field(50, ge=1, description="How often losses are reported.")
    eval_every_n_steps: Integer = Field(200, ge=1, description="How often validation runs.")
    save_every_n_steps: Integer = Field(500, ge=1, description="How often a checkpoint is written.")
    fp16: bool = Field(False, description="Mixed precision: float16 on a GPU, bfloat16 on a CPU.")
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d{1,2})?)$", description="auto, cpu, mps or cuda:1.")
    use_pd: bool = Field(True, description="Give more weight to loss terms that stay above their thresholds.")
    pd_config: PDConfig = Field(PDConfig(), description="Thresholds and bounds of the dynamic loss weights.")
    use_curriculum: bool = Field(True, description="Start with the short examples.")
    curriculum_boundary: Integer = Field(10, ge=1, description="An example of at most so many tokens is short.")

    def trainer_config(self, output_dir: Path | None, **overrides: Any) -> "TrainerConfig":
        own = {name: getattr(self, name) for name in TrainingSettings.model_fields}
        return TrainerConfig(**own | overrides, output_dir=output_dir)


class TrainerConfig(TrainingSettings):
    output_dir: Path | None = Field(None, description="Where checkpoints go. Unset, nothing is written.")
