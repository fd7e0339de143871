"""A job's progress bar, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..pipelines.context import Watcher


class Bar(Watcher):
    def __init__(self, display: Progress, name: str) -> None:
        self._display = display
        self._task = display.add_task(name, total=None, amount="", losses="")
        self._alerts: set[str] = set()

    def progress(self, done: float, total: float | None, unit: str) -> None:
        amount = decimal(int(done)) if unit == "bytes" else f"{done:,.0f} {unit}"
        self._display.update(self._task, completed=done, total=total, amount=amount)
        self._display.start()  # not before, so that a refused job prints only its error

    def status(self, values: dict[str, Any]) -> None:
        if "size" in values:
            self._display.console.print(values["size"], markup=False)
        if "total" in values.get("losses", {}):
            self._display.update(self._task, losses=f"loss {values['losses']['total']:.4g}")
        for alert in [*values.get("alerts", []), *(f"Warning: {each}" for each in values.get("warnings", []))]:
            if alert not in self._alerts:
                self._alerts.add(alert)
                self._display.console.print(alert, markup=False)


@contextmanager
def progress_bar(name: str, hidden: bool, shows_bar: bool = True) -> Iterator[Bar]:
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[amount]}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[losses]}"),
    )
    console = Console(stderr=True, quiet=hidden, soft_wrap=True)
    display = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False, disable=not shows_bar)
    try:
        yield Bar(display, name)
    finally:
        if display.live.is_started:
            display.stop()
