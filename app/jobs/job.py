"""A job, as the table stores it and the admin routes show it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
OutputState = Literal["replaced", "deleted"]
ACTIVE: tuple[State, ...] = ("queued", "running")


class JobProgress(BaseModel):
    done: float = 0
    total: float | None = None
    unit: str = ""
    rate: float | None = Field(None, description="Units a second, since this stage of this run began.")
    seconds_left: float | None = Field(None, description="Of this stage; null until the estimate is steady.")


class Job(BaseModel):
    id: str
    kind: str
    state: State
    settings: dict[str, Any] = Field(description="As they were sent.")
    model: str | None = Field(None, description="Only a server of this model runs the job; null if any may.")
    progress: JobProgress = JobProgress()
    status: dict[str, Any] = Field({}, description="What the kind shows while it runs, such as losses and alerts.")
    error: str | None = None
    inputs: list[str] | None = Field(None, description="The files and folders that it reads, named as its outputs.")
    outputs: list[str] = Field([], description="Relative to the data directory when they are inside it.")
    output_state: OutputState | None = Field(None, description="Set once its outputs are no longer its own.")
    output_notice: str | None = Field(None, description="The same, as a sentence.")
    replaced_by: str | None = Field(None, description="The job that wrote over them.")
    output_stamps: dict[str, str] = Field({}, description="Digests by which a change to an output is noticed.")
    report: dict[str, Any] | None = None
    created_at: datetime
    started_at: datetime | None = Field(None, description="When its first run was allowed to write.")
    finished_at: datetime | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def resumable(self) -> bool:
        return self.state in ("failed", "cancelled") and not self.replaced_by

    def without(self, output: str, state: OutputState, by: str | None = None) -> "Job":
        cause = f"by job {by}" if by else "since this job wrote it"
        notice = f"{output} has been {state} {cause}"
        return self.model_copy(update={"output_state": state, "output_notice": notice, "replaced_by": by})


class JobList(BaseModel):
    jobs: list[Job] = Field(description="Newest first.")
