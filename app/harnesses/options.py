"""The options of `eval`. Those that lm-eval has too keep its names."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from ..api.options import Position
from ..core.errors import InvalidInput
from ..core.strict import Seed, Strict
from ..store.states import Manifest

REPORT, SAMPLES = "report.json", "samples.jsonl"
FORMAT, VERSION = "lasttoken evaluation", 1


def holds_evaluation(folder: Path) -> bool:
    """Whether `REPORT` and `SAMPLES` in this store's folder are ours."""
    with suppress(InvalidInput, OSError):
        return "tasks" in Manifest.read(folder).settings
    return False


class EvalOptions(Strict):
    tasks: list[str] = Field(min_length=1, description="Task, group or tag names, or YAML files. Commas separate.")
    output: Path = Field(description="The folder for the state store and the report.")
    include_path: Path | None = Field(None, description="A folder of more task files.")
    num_fewshot: int | None = Field(None, ge=0, description="Examples in each prompt. Default: the task's own.")
    limit: int | None = Field(None, ge=1, description="Take only each task's first so many documents.")
    apply_chat_template: bool = Field(False, description="Render prompts as chats, each example a turn.")
    system_instruction: str | None = Field(None, description="Put before each prompt.")
    enable_thinking: bool | None = Field(None, description="Handed to the chat template.")
    think_end_token: str | None = Field(None, min_length=1, description="Grade only the text after this marker.")
    gen_kwargs: dict[str, Any] = Field({}, description='Overrides the tasks\' own, as in {"max_gen_toks": 512}.')
    metadata: dict[str, Any] = Field({}, description="Handed to tasks that build their own data.")
    seed: Seed = Field(1234, description="For sampled answers.")
    truncate: bool = Field(False, description="Cut the start off a prompt that does not fit, instead of stopping.")
    confirm_run_unsafe_code: bool = Field(False, description="Allow tasks that run the model's code.")
    layers: list[int] = Field([], description="More layers to store, numbered as transformers' hidden_states.")
    position: Position = Field("final", description="Which token's state is stored.")
    label: str | None = Field(
        None, description="METRIC or METRIC,FILTER to label rows by. Default: each task's first that is 0 or 1."
    )

    @field_validator("tasks", mode="before")
    @classmethod
    def _split_at_commas(cls, given: Any) -> Any:
        texts = [given] if isinstance(given, str) else given
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            return given
        names = [name.strip() for text in texts for name in ([text] if os.path.isfile(text) else text.split(","))]  # noqa: PTH113 (Path's raises on a long name)
        if not any(names):
            raise ValueError("name at least one task")
        return list(dict.fromkeys(filter(None, names)))

    def stored(self) -> dict[str, Any]:
        """As the store and the report keep them, without saying where on which machine its files lay."""
        own = self.model_dump(mode="json", exclude={"output", "include_path", "overwrite"})
        return own | {"tasks": [Path(name).name for name in self.tasks]}
