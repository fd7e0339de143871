"""What a pipeline is handed, and what it hands back."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from ..settings import Settings

_Shard = TypeVar("_Shard")
_Done = TypeVar("_Done")


@dataclass(frozen=True)
class Result:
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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def process_rank() -> int:
    """This process's place among those that `accelerate launch` started."""
    return int(next(filter(None, map(os.getenv, ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"))), 0))


class Context:
    """`predict` goes to the server at `url`, or else to a model that `settings` loads here on first use."""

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
        self._url = url
        self._watcher = watcher or Watcher()
        self._model: Any = None
        self._loading = threading.Lock()

    @property
    def data_dir(self) -> Path:
        return self.settings.data_dir

    def predict(self, body: dict[str, Any]) -> dict[str, Any]:
        """A `/predict` body in, its reply out, at bulk priority. Safe to call from several threads."""
        with self._loading:
            if self._model is None:
                self._model = self._open_model()
        body = {**body, "priority": "bulk"}
        return self._model.predict(body) if self._url else self._model(body)

    def _open_model(self) -> Any:
        if self._url:
            from ..client import Client

            key = self.settings.api_key
            return Client(self._url, api_key=key.get_secret_value() if key else None, progress=False)
        from ..endpoint import EndpointHandler

        return EndpointHandler(self.settings.model, **self.settings.model_dump(exclude={"model"}))

    def progress(self, done: float, total: float | None = None, unit: str = "rows") -> None:
        """`done` counts from the job's start, across resumes. Call it once before the work, then freely."""
        self._watcher.progress(done, total, unit)

    def status(self, **values: Any) -> None:
        """Sets these keys of the job's live status, such as `losses` and `alerts`, to plain JSON values."""
        self._watcher.status(values)

    def map_shards(
        self, function: Callable[[_Shard], _Done], shards: Iterable[_Shard], workers: int | None = None
    ) -> Iterator[_Done]:
        """Results in order. Only a few shards are taken ahead, so memory stays flat.

        The pool holds threads, one a core by default: the work must release the GIL, as tokenizers and torch do.
        """
        workers = workers or usable_cores()
        pool = ThreadPoolExecutor(workers)
        ahead: deque[Future[_Done]] = deque()
        try:
            for future in _submit_each(pool, function, shards):
                ahead.append(future)
                if len(ahead) > 2 * workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        if self._model is not None:
            self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _submit_each(
    pool: ThreadPoolExecutor, function: Callable[[_Shard], _Done], shards: Iterable[_Shard]
) -> Iterator[Future[_Done]]:
    """A failure to read the next shard waits its turn, so that the shards before it are still finished."""
    try:
        for shard in shards:
            yield pool.submit(function, shard)
    except Exception as error:
        failed: Future[_Done] = Future()
        failed.set_exception(error)
        yield failed
