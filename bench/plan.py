"""What one run of the benchmark was asked to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .questions import Question
from .workloads import NAMES, Workload

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Record = dict[str, Any]  # one result, as it is saved


class CannotRun(Exception):
    """Why a contender is left out of a workload, or of the run. The report prints the message."""


@dataclass(frozen=True)
class Plan:
    model: str = DEFAULT_MODEL
    data: Path | None = None
    workloads: tuple[str, ...] = NAMES
    share: float = 1  # of each workload's rows, and of the length of the long work
    max_new_tokens: int | None = None
    avx2: bool = False
    random_weights: bool = False
    stock_dtype: str | None = None  # of the transformers contenders; a trial settles it when None
    llama_server: Path | None = None
    llama_gguf: Path | None = None
    llama_q8_gguf: Path | None = None
    openvino_model: Path | None = None
    vllm_venv: Path | None = None
    released: Path | None = None  # another checkout of lasttoken
    rounds: int = 3
    one_at_a_time: bool = False
    repeat_under: float = 60
    checked_rows: int = 4
    overrides: dict[str, Any] = field(default_factory=dict)  # replace the contenders' settings of the same name


@dataclass(frozen=True)
class Inputs:
    """What each part of a run is handed in its own process."""

    plan: Plan
    questions: list[Question]
    workloads: dict[str, Workload]
    records: list[Record]  # of the parts before it


def failure(error: Exception) -> Record:
    reason = str(error) if isinstance(error, CannotRun) else f"{type(error).__name__}: {error}"
    return {"kind": "failure", "reason": " ".join(reason.split())[:600]}
