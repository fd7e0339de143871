from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from ...core.errors import InvalidInput
from ...corpus.options import TokenizeOptions
from ...corpus.token_files import TokenFiles
from ..context import Context
from ..job_settings import InputPattern, JobSettings, ModelName, OutputPath


class TokenizeSettings(JobSettings, TokenizeOptions):
    input_file: InputPattern = Field(description="Text, JSONL (.gz, .zst) or Parquet: a file, folder or glob.")
    model_id: ModelName = Field(".", description="Hub id or folder of the tokenizer.")
    output_prefix: OutputPath = Field(Path("data"), description="Shards are called <output_prefix>_<i>.pt.")

    @field_validator("output_prefix", mode="before")
    @classmethod
    def _ends_in_a_name(cls, value: Any) -> Any:
        if isinstance(value, str | Path) and str(value).rpartition("/")[2] in ("", ".", ".."):
            raise ValueError("must end in a name, as in shards/data")
        return value

    def output_paths(self, data_dir: Path) -> list[Path]:
        files = TokenFiles(self.output_prefix)
        return [files.manifest, *files.existing()]

    def check(self, context: Context) -> None:
        folder = Path(self.model_id)
        if folder.is_dir() and not any([*folder.glob("*token*.*"), *folder.glob("vocab.*"), *folder.glob("*.model")]):
            raise InvalidInput(f"model_id: the folder {folder.absolute()} holds no tokenizer; give a Hub id or a model")
