"""The settings that say where a dataset is and how to read it."""

import codecs
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ...api.schemas import FilledText, Integer, Strict
from ...data.cells import Columns, LabelKind
from ...data.choices import ChoiceKey
from ...data.tables import Notes, Reading, Record, read_hub, read_table
from ...grading.grader import TakesGradingFunction
from ...verifier.recipe import Prompting
from ..job_settings import DatasetName, InputPath


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!a:.40} is no text encoding: try utf-16 or cp1252") from None
    return codecs.lookup(name).name


class TableSettings(Strict):
    columns: Columns = Field({}, description='The file\'s own names, or dotted paths: {"answers": "answers.text"}.')
    split: FilledText | None = Field(None, description="A Hub dataset's split, a sheet, or a key of a JSON file.")
    encoding: Annotated[FilledText, AfterValidator(_text_encoding)] = Field("utf-8", description="Of a text file.")
    quoting: bool | None = Field(None, description="Whether quotes in a CSV or TSV file enclose cells.")
    choice_key: ChoiceKey = Field("auto", description="How a row names its right choice.")

    def reading(self, main: list[str], others: list[str], notes: Notes) -> Reading:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return Reading(main, others, self.split, encoding, self.quoting, notes)


class Source(TakesGradingFunction, Prompting, TableSettings):
    """All that decides which examples a dataset gives."""

    input_file: InputPath | None = Field(None, description="JSON, JSONL, CSV, TSV, xlsx or Parquet.")
    dataset: DatasetName | None = Field(None, description="A Hub dataset's id, in place of input_file.")
    subset: FilledText | None = Field(None, description="The Hub dataset's configuration.")
    label_kind: LabelKind = Field("binary", description="What the column label holds.")
    skip_bad_rows: bool = Field(False, description="List the rows that cannot be used, and go on without them.")
    limit: Integer | None = Field(None, ge=1, lt=2**63, description="Read only the first so many rows.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.input_file is None) == (self.dataset is None):
            raise ValueError("give input_file or dataset, and not both")
        if self.subset and not self.dataset:
            raise ValueError("subset needs dataset")
        return self

    @property
    def source_name(self) -> str:
        return str(self.input_file or self.dataset)

    def records(self, reading: Reading) -> Iterator[Record]:
        if self.input_file:
            return read_table(self.input_file, reading)
        return read_hub(self.source_name, self.subset, reading)
