"""What `tokenize` can be asked."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...api.schemas import FilledText, Integer, Text
from ...core.errors import InvalidInput
from ...corpus.documents import DELIMITER, InputFormat
from ...corpus.token_files import TokenFiles
from ..context import Context
from ..job_settings import InputPattern, JobSettings, ModelName, OutputPath


class TokenizeSettings(JobSettings):
    input_file: InputPattern = Field(description="Text, JSONL (.gz, .zst) or Parquet: a file, folder or glob.")
    model_id: ModelName = Field(".", description="Hub id or folder of the tokenizer.")
    output_prefix: OutputPath = Field(Path("data"), description="Shards are called <output_prefix>_<i>.pt.")
    format: Literal["pt", "packed"] = Field("pt", description="packed is flat ids with offsets, and far smaller.")
    chunk_size: Integer = Field(2000, ge=1, lt=2**63, description="Windows in each .pt shard.")
    max_length: Integer = Field(8192, ge=1, le=2**24, description="Tokens in a window.")
    overlap_size: Integer = Field(512, ge=0, description="Tokens that a window repeats from the one before.")
    label_overlap: bool = Field(False, description="Label the repeated tokens in both windows.")
    input_format: InputFormat = Field("auto", description="auto goes by the end of each file's name.")
    delimiter: FilledText = Field(DELIMITER, max_length=1024, description="Separates the documents of a text file.")
    text_field: FilledText = Field("text", description="The JSONL key or Parquet column that holds a document.")
    bos_token: Text | None = Field(None, description="Begins each document. Default: the tokenizer's; empty: none.")
    eos_token: FilledText | None = Field(None, description="Ends each document. Default: the tokenizer's.")
    parse_special_tokens: bool = Field(False, description="Turn special-token text in documents into control tokens.")
    check_space: bool = Field(True, description="Refuse to start when the output is not expected to fit.")
    workers: Integer | None = Field(None, ge=1, le=1024, description="Threads, or Ray tasks. Default: all cores.")

    @field_validator("output_prefix", mode="before")
    @classmethod
    def _ends_in_a_name(cls, value: Any) -> Any:
        if isinstance(value, str | Path) and str(value).rpartition("/")[2] in ("", ".", ".."):
            raise ValueError("must end in a name, as in shards/data")
        return value

    @model_validator(mode="after")
    def _windows_advance(self) -> Self:
        if self.overlap_size >= self.max_length:
            raise ValueError(f"overlap_size ({self.overlap_size}) must be smaller than max_length ({self.max_length})")
        return self

    def output_paths(self, data_dir: Path) -> list[Path]:
        files = TokenFiles(self.output_prefix)
        return [files.manifest, *files.existing()]

    def check(self, context: Context) -> None:
        folder = Path(self.model_id)
        if folder.is_dir() and not any([*folder.glob("*token*.*"), *folder.glob("vocab.*"), *folder.glob("*.model")]):
            raise InvalidInput(f"model_id: the folder {folder.absolute()} holds no tokenizer; give a Hub id or a model")
