"""What the benchmark asks of an engine."""

import os
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import psutil

from ..memory import own_peak_rss
from ..plan import Plan
from ..workloads import Workload


@dataclass(frozen=True)
class Output:
    answers: list[list[int]]  # per row, the end token included; empty rows for embed
    states: list[list[float]] | None = None  # per row, from contenders that return them


class Contender(ABC):
    """Lives in a process of its own. Whatever it enters on `cleanup` is closed when the last round ends."""

    defaults: ClassVar[dict[str, Any]] = {}
    by_workload: ClassVar[dict[str, dict[str, Any]]] = {}
    streams: ClassVar[bool] = False  # whether `run` takes a staggered workload
    precision: str
    version: str
    startup_seconds: float

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        self.plan = plan
        self.cleanup = cleanup
        self.settings: dict[str, Any] = {}

    def prepare(self, workload: Workload) -> None:
        """Takes the settings that suit a workload. Not timed."""
        chosen = self.defaults | self.by_workload.get(workload.name, {})
        self.settings = {name: self.plan.overrides.get(name, value) for name, value in chosen.items()}

    def clear_prefix_cache(self, workload: Workload) -> None:  # noqa: B027  (most keep none between requests)
        """Called before each timing."""

    @abstractmethod
    def run(self, workload: Workload) -> Output: ...

    def peak_rss(self) -> int:
        return own_peak_rss(os.getpid())

    def rows_per_step(self) -> float | None:
        """The mean batch of the last timing, from a contender that tells it."""
        return None


def process_age() -> float:
    """Seconds since this process began, imports included."""
    began = psutil.Process().create_time() - psutil.boot_time()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - began
