"""A job, as the table stores it and the admin routes show it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[State, ...] = ("queued", "running")


class Progress(BaseModel):
    done: float = 0
    total: float | None = None
    unit: str = ""
    rate: float | None = Field(None, description="Units a second, since this run began.")
    seconds_left: float | None = None


class Job(BaseModel):
    id: str
    kind: str
    state: State
    settings: dict[str, Any] = Field(description="As they were sent.")
    model: str | None = Field(None, description="Only a server of this model runs the job; null if any may.")
    progress: Progress = Progress()
    status: dict[str, Any] = Field({}, description="What the kind shows while it runs, such as losses and alerts.")
    error: str | None = None
    outputs: list[str] = Field([], description="Relative to the data directory when they are inside it.")
    report: dict[str, Any] | None = None
    created_at: datetime
    started_at: datetime | None = Field(None, description="When its first run was allowed to write.")
    finished_at: datetime | None = None


class JobList(BaseModel):
    jobs: list[Job] = Field(description="Newest first.")
