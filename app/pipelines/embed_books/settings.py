"""Settings of `embed-books`."""

from pathlib import Path

from pydantic import Field

from ...core.errors import InvalidInput
from ...core.strict import Integer
from ...inverter.texts import find_books
from ..context import Context
from ..job_settings import InputPattern, JobSettings, ModelName, OutputPath


class EmbedBooksSettings(JobSettings):
    books: InputPattern = Field(description="A folder of .txt or .md files, or a glob. Each file is one book.")
    output: OutputPath = Field(description="The .pt file to write.")
    chunk_tokens: Integer = Field(8, ge=1, le=256, description="Tokens per chunk.")
    max_chunks_per_book: Integer | None = Field(None, ge=1, description="Take so many, spread evenly. Default: all.")
    tokenizer: ModelName | None = Field(None, description="The model's tokenizer, if its name does not load here.")

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output]

    def check(self, context: Context) -> None:
        if self.output.is_dir():
            raise InvalidInput(f"output must name a .pt file, and {self.output} is a folder")
        if self.output in find_books(self.books):
            raise InvalidInput(f"output {self.output} is one of the books")
