"""What a pipeline is handed, and what it hands back."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from ..client.predictor import Predictor
from ..core.files import relative_to
from ..core.ray_connection import is_loopback, ray_cluster
from ..core.settings import Settings
from ..core.system import usable_cores

_Shard = TypeVar("_Shard")
_Done = TypeVar("_Done")


@dataclass(frozen=True)
class JobResult:
    outputs: list[Path]
    """The files and folders that were made."""
    report: dict[str, Any] = field(default_factory=dict)
    """Plain JSON values."""


class Watcher:
    """Hears how a run is going. This one ignores it; a progress bar and the job table override it."""

    def progress(self, done: float, total: float | None, unit: str) -> None:
        pass

    def status(self, values: dict[str, Any]) -> None:
        pass


def process_rank() -> int:
    """This process's place among those that `accelerate launch` started."""
    return int(next(filter(None, map(os.getenv, ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"))), 0))


class Context:
    """A run's model, its way to tell how it is going, and its threads or Ray tasks."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        url: str | None = None,
        resume: bool = False,
        watcher: Watcher | None = None,
    ) -> None:
        self.settings = settings or Settings()
        self.resume = resume
        """Continue from whatever an earlier run left, which may be nothing."""
        self.url = url
        self.warnings: list[str] = []
        self._watcher = watcher or Watcher()
        self.predictor = Predictor(self.settings, url)
        self._on_close = ExitStack()
        self._on_close.callback(self.predictor.close)
        self._is_spread = self._stay_here = False

    @property
    def data_dir(self) -> Path:
        return self.settings.data_dir

    def predict(self, body: dict[str, Any]) -> dict[str, Any]:
        return self.predictor.predict(body)

    def progress(self, done: float, total: float | None = None, unit: str = "rows") -> None:
        """`done` counts from the job's start, across resumes. Call it once before the work, then freely."""
        self._watcher.progress(done, total, unit)

    def status(self, **values: Any) -> None:
        """Sets these keys of the job's live status, such as `losses` and `alerts`, to plain JSON values."""
        self._watcher.status(values)

    def warn(self, *messages: str) -> None:
        """Of what may not be as the user meant it. They are shown at once, and end up in the report."""
        if new := [message for message in map(self.relative, messages) if message not in self.warnings]:
            self.warnings += new
            self.status(warnings=list(self.warnings))

    def relative(self, text: object) -> str:
        """A path, or a message with paths, as it is to be stored."""
        return relative_to(self.data_dir.resolve(), str(text))

    def map_shards(
        self, function: Callable[[_Shard], _Done], shards: Iterable[_Shard], workers: int | None = None
    ) -> Iterator[_Done]:
        """Results in order. Only a few shards are taken ahead, so memory stays flat.

        They run as Ray tasks after `spread`, and otherwise in threads, one a core by default: the work must release
        the GIL, as tokenizers and torch do.
        """
        if self._is_spread:
            from .ray_tasks import RayTasks, cluster_cores

            tasks = RayTasks(function, self._stay_here)
            yield from _in_order(tasks.submit, shards, workers or 2 * cluster_cores())
            return
        workers = workers or self.settings.threads or usable_cores()
        pool = ThreadPoolExecutor(workers)
        try:
            yield from _in_order(lambda shard: pool.submit(function, shard).result, shards, 2 * workers + 1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def spread(self, *, predicts: bool) -> None:
        """Joins the Ray cluster that the settings name, if any. A model in this process keeps the work here."""
        if self.settings.ray_address and (self.url or not predicts):
            self._on_close.enter_context(ray_cluster(self.settings.ray_address))
            self._is_spread = True
            self._stay_here = predicts and is_loopback(urlsplit(self.url or "").hostname or "")

    def close(self) -> None:
        self._on_close.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A Ray task gets a way to the server, and nothing else."""
        return partial(Context, url=self.url), (Settings.model_construct(api_key=self.settings.api_key),)


def _in_order(submit: Callable[[_Shard], Callable[[], _Done]], shards: Iterable[_Shard], most: int) -> Iterator[_Done]:
    """A failure to read the next shard waits its turn, so that the shards before it are still finished."""
    ahead: deque[Callable[[], _Done]] = deque()
    remaining = iter(shards)
    while True:
        try:
            ahead.append(submit(next(remaining)))
        except Exception as error:
            while ahead:
                yield ahead.popleft()()
            if isinstance(error, StopIteration):
                return
            raise
        if len(ahead) >= most:
            yield ahead.popleft()()
