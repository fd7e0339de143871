from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...errors import InvalidInput, TooLarge
from ...schemas import FilledText, Integer, Number, Parameters, Position, Seed
from ..context import Context
from ..job_settings import InputPath, JobSettings, OutputPath

Column = Literal["id", "group", "question", "answers", "answer", "text", "label"]
Grading = Literal["contains", "exact", "number"]
Mode = Literal["generate", "embed"]

_SAMPLING = {"n", "max_new_tokens", "top_p", "top_k", "repetition_penalty", "stop", "truncate"}
_SHARED = {"layers", "position", "final_norm", "chat", "enable_thinking"}


def _as_in_predict(name: str) -> Any:
    return Parameters.model_fields[name]


class CollectSettings(JobSettings):
    input_file: InputPath = Field(description="A JSONL, CSV or Parquet file.")
    output: OutputPath = Field(description="The state store's folder.")
    columns: dict[Column, FilledText] = Field({}, description='The file\'s own names: {"question": "prompt"}.')
    prompt_template: FilledText | None = Field(
        None, description="Wraps each row; {question} or {text} stands for the row's own."
    )
    grading: Grading = Field("contains", description="How a generated answer is compared with the references.")
    mode: Mode | None = Field(None, description="Default: embed the rows that have a label, and generate the rest.")
    seed: Seed = Field(0, description="With the row's and the sample's number, it fixes each sample.")
    concurrency: Integer = Field(8, ge=1, le=256, description="Requests in flight, of about 32 samples each.")

    n: Integer = _as_in_predict("n")
    max_new_tokens: Integer = Field(256, ge=1, description="An answer cut off here gets no label.")
    temperature: Number | None = Field(None, ge=0, description="Default: 0.8 when n is above 1, else 0.")
    top_p: Number | None = _as_in_predict("top_p")
    top_k: Integer | None = _as_in_predict("top_k")
    repetition_penalty: Number | None = _as_in_predict("repetition_penalty")
    stop: list[FilledText] = _as_in_predict("stop")
    truncate: Integer | None = _as_in_predict("truncate")
    max_length: Integer = _as_in_predict("max_length")
    chat: bool | None = Field(None, description="Wrap a question as a user turn. Default: if there is a template.")
    enable_thinking: bool | None = _as_in_predict("enable_thinking")
    layers: list[Integer] = Field([], description="Layers to keep beside the last; a verifier picks the best.")
    position: Position = _as_in_predict("position")
    final_norm: bool = _as_in_predict("final_norm")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _template_has_a_place(self) -> Self:
        if self.prompt_template and "{question}" not in self.prompt_template and "{text}" not in self.prompt_template:
            raise ValueError("prompt_template needs {question} or {text}")
        return self

    def parameters(self, mode: Mode) -> dict[str, Any]:
        """For `/predict`."""
        own = self.model_dump(
            include=_SHARED | (_SAMPLING if mode == "generate" else {"max_length"}), exclude_none=True
        )
        if mode == "generate":
            own["temperature"] = (0.8 if self.n > 1 else 0) if self.temperature is None else self.temperature
        return {**own, "mode": mode, "logprobs": True, "encoding": "base64"}

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output]

    def check(self, context: Context) -> None:
        from ...storage.states import ROWS
        from .examples import read_examples

        if self.n > context.settings.max_n:
            raise TooLarge(f"n is {self.n}, and the limit is {context.settings.max_n}")
        if self.output.is_file() or self.input_file.resolve() == self.output.resolve() / ROWS:
            raise InvalidInput(f"output must be a folder of its own, and {self.output} is a file or the input's store")
        next(read_examples(self))
