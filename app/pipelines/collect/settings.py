from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from ...api.schemas import AnyPosition, Integer, Parameters, Seed
from ...core.errors import InvalidInput, TooLarge
from ...data.examples import read_examples
from ...store.states import GREEDY, ROWS, StoreDtype
from ...verifier.recipe import Mode
from ..context import Context
from ..job_settings import JobSettings, OutputPath
from .source import Source

_CHEAP_TO_OPEN_BYTES = 2**24
_LEADING = ["input_file", "output", "columns", "prompt_template", "n", "layers", "preview", "skip_bad_rows"]


class CollectSettings(Source, JobSettings):
    model_config = ConfigDict(json_schema_extra={"leading": [*_LEADING]})

    output: OutputPath = Field(description="The state store's folder.")
    preview: bool = Field(False, description="Only check the rows, and show the first prompts and references.")
    seed: Seed = Field(0, description="With the row's and the sample's number, it fixes each sample.")
    concurrency: Integer = Field(8, ge=1, le=256, description="Requests in flight, of about 32 samples each.")
    layers: list[Integer] = Field([], description="Layers to keep beside the last; a verifier picks the best.")
    position: AnyPosition = Parameters.model_fields["position"]  # type: ignore[assignment]
    every: Integer = Parameters.model_fields["every"]  # type: ignore[assignment]
    store_dtype: StoreDtype = Field("float32", description="float16 halves the store.")
    final_norm: bool = Parameters.model_fields["final_norm"]  # type: ignore[assignment]

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return super().respelt({"output": "preview"} | data if data.get("preview") else data)  # it is not written

    @model_validator(mode="after")
    def _every_is_of_all(self) -> Self:
        if self.every > 1 and self.position != "all":
            raise ValueError("every needs position all")
        return self

    def parameters(self, mode: Mode) -> dict[str, Any]:
        states = self.model_dump(include={"layers", "position", "every", "final_norm"})
        return {**super().parameters(mode), **states, "logprobs": True, "encoding": "base64"}

    def greedily(self) -> Self:
        """The settings of the store of greedy answers that lies inside a store of sampled ones."""
        return self.model_copy(update={"n": 1, "temperature": 0, "output": self.output / GREEDY})

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [] if self.preview else [self.output]

    def check(self, context: Context) -> None:
        if self.n > context.settings.max_n:
            raise TooLarge(f"n is {self.n}, and the limit is {context.settings.max_n}")
        holds_input = self.input_file and self.input_file.resolve() == self.output.resolve() / ROWS
        if not self.preview and (self.output.is_file() or holds_input):
            raise InvalidInput(f"output must be a folder of its own, and {self.output} is a file or the input's store")
        # A server checks in its own process, where reading a large document would hold up its requests.
        if self.input_file and self.input_file.stat().st_size < _CHEAP_TO_OPEN_BYTES:
            next(read_examples(self))
