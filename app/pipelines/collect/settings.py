from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ...errors import InvalidInput, TooLarge
from ...schemas import AnyPosition, FilledText, Integer, Parameters, Seed
from ...storage.states import GREEDY, ROWS, StoreDtype
from ...verifiers.recipe import Mode, Recipe
from ..context import Context
from ..job_settings import InputPath, JobSettings, OutputPath

Column = Literal["id", "group", "question", "answers", "answer", "text", "label"]


class CollectSettings(Recipe, JobSettings):
    input_file: InputPath = Field(description="A JSONL, CSV or Parquet file.")
    output: OutputPath = Field(description="The state store's folder.")
    columns: dict[Column, FilledText] = Field({}, description='The file\'s own names: {"question": "prompt"}.')
    seed: Seed = Field(0, description="With the row's and the sample's number, it fixes each sample.")
    concurrency: Integer = Field(8, ge=1, le=256, description="Requests in flight, of about 32 samples each.")
    layers: list[Integer] = Field([], description="Layers to keep beside the last; a verifier picks the best.")
    position: AnyPosition = Parameters.model_fields["position"]  # type: ignore[assignment]
    every: Integer = Parameters.model_fields["every"]  # type: ignore[assignment]
    store_dtype: StoreDtype = Field("float32", description="float16 halves the store.")
    final_norm: bool = Parameters.model_fields["final_norm"]  # type: ignore[assignment]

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
        return [self.output]

    def check(self, context: Context) -> None:
        from .examples import read_examples

        if self.n > context.settings.max_n:
            raise TooLarge(f"n is {self.n}, and the limit is {context.settings.max_n}")
        if self.output.is_file() or self.input_file.resolve() == self.output.resolve() / ROWS:
            raise InvalidInput(f"output must be a folder of its own, and {self.output} is a file or the input's store")
        next(read_examples(self))
