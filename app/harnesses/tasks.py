"""Finds lm-eval tasks, and refuses what cannot run before any of it does."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lm_eval.tasks.manager import Kind, TaskIndex, TaskManager

from ..core.errors import InvalidInput, NotFound, one_line
from .labels import filter_names
from .options import EvalOptions


class Tasks(TaskManager):
    """Keeps what lm-eval loads through it. lm-eval does the loading, since it first seeds what tasks shuffle with."""

    def __init__(self, settings: EvalOptions) -> None:
        self._settings = settings
        folder, metadata = settings.include_path, settings.metadata
        if folder and not folder.is_dir():
            raise NotFound(f"include_path: {folder} is not a folder")
        super().__init__(include_path=folder, include_defaults=False, metadata=metadata)
        # Indexing lm-eval's own thousands of task files takes seconds, and a task in a file of one's own needs none.
        if any(self._kind(name) is not Kind.TASK for name in settings.tasks):
            super().__init__(include_path=folder, metadata=metadata)
        for name in settings.tasks:
            if self._kind(name) is None:
                similar = ", ".join(get_close_matches(name, self.all_tasks))
                raise NotFound(f"No task or task file is named {name!r}" + (f"; similar: {similar}" if similar else ""))
        self.loaded: dict[str, Any] = {"tasks": {}}

    def load(self, task_list: list[str]) -> dict[str, Any]:
        try:
            self.loaded = super().load(task_list)
        except Exception as error:  # a task is a file of templates and code, and its data can be anywhere
            cause = f" ({one_line(error.__cause__)})" if error.__cause__ else ""
            raise InvalidInput(f"Cannot load {', '.join(task_list)}: {one_line(error)}{cause}") from None
        tasks = self.loaded["tasks"]
        for name, task in tasks.items():
            if getattr(task, "MULTIMODAL", False):
                raise InvalidInput(f"{name} needs images or audio, and lasttoken takes text only")
            if getattr(task, "UNSAFE_CODE", False) and not self._settings.confirm_run_unsafe_code:
                raise InvalidInput(f"{name} runs code that the model wrote: allow it with --confirm-run-unsafe-code")
        keys = {f"{m},{f}" for task in tasks.values() for m in task.aggregation() for f in filter_names(task)}
        label = self._settings.label
        if label and label not in keys | {key.partition(",")[0] for key in keys}:
            raise InvalidInput(f"label: no task has {label!r}; they have {' '.join(sorted(keys))}")
        return self.loaded

    def _kind(self, name: str) -> Kind | None:
        try:
            entry = self.task_index.get(name) or TaskIndex.entry_from_path(Path(name))
        except Exception as error:
            raise InvalidInput(f"{name} is not an lm-eval task file: {one_line(error)}") from None
        return entry.kind if entry else None
