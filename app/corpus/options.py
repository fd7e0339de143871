"""What the tokenizer can be asked."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from ..core.strict import FilledText, Integer, Strict, Text
from .documents import DELIMITER, InputFormat


class TokenizeOptions(Strict):
    input_file: Path
    model_id: str = "."
    output_prefix: Path = Path("data")
    overwrite: bool = False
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

    @model_validator(mode="after")
    def _windows_advance(self) -> Self:
        if self.overlap_size >= self.max_length:
            raise ValueError(f"overlap_size ({self.overlap_size}) must be smaller than max_length ({self.max_length})")
        return self
