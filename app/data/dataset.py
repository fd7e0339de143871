"""The settings that say where a dataset is and how to read it."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..core.strict import FilledText, Integer, Strict
from .cells import Columns, LabelKind
from .choices import ChoiceKey
from .tables import ReadingNotes, Record, TableReading, read_hub, read_table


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

    def reading(self, main: list[str], others: list[str], notes: ReadingNotes) -> TableReading:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return TableReading(main, others, self.split, encoding, self.quoting, notes)


class Dataset(TableSettings):
    """All that decides which examples a file, or a dataset of the Hub, gives."""

    input_file: Path | None = None
    dataset: str | None = None
    subset: FilledText | None = Field(None, description="The Hub dataset's configuration.")
    prompt_template: str | None = None
    mode: Literal["generate", "embed", "check"] | None = None
    label_kind: LabelKind = Field("binary", description="What the column label holds.")
    skip_bad_rows: bool = Field(False, description="List the rows that cannot be used, and go on without them.")
    limit: Integer | None = Field(None, ge=1, lt=2**63, description="Read only the first so many rows.")

    @property
    def source_name(self) -> str:
        return str(self.input_file or self.dataset)

    @property
    def needs_references(self) -> bool:
        """False where something else says what is right, so that a row may leave them out."""
        return True

    @property
    def grades_labelled_rows(self) -> bool:
        """True where a row's own label does not replace its references."""
        return False

    def records(self, reading: TableReading) -> Iterator[Record]:
        if self.input_file:
            return read_table(self.input_file, reading)
        return read_hub(self.source_name, self.subset, reading)
