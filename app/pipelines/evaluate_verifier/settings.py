import hashlib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from ...core.errors import InvalidInput
from ...core.strict import FilledText, Integer, Seed
from ...store.states import StateStore, common_layers
from ...upstream.client import upstream
from ...verifier.probes import Readout
from ...verifier.verifier import Verifier
from ...verifier.versions import FOLDER, Verifiers, check_name
from ..context import Context
from ..job_settings import InputPath, JobSettings, OutputPath

SCORES, RECEIPTS = "scores.jsonl", ".receipts.sqlite"
FILES = SCORES, "report.html", "report.json"
_LONGEST_NAME = 200


class EvaluateVerifierSettings(JobSettings):
    model_config = ConfigDict(json_schema_extra={"leading": ["store", "verifiers", "by"]})

    store: InputPath = Field(description="A state store of the verifiers' model.")
    verifiers: list[Annotated[str, AfterValidator(check_name)]] = Field(
        min_length=1, max_length=16, description="Their names."
    )
    by: list[FilledText] = Field([], max_length=16, description="Columns to break the figures down by.")
    fallback: FilledText | None = Field(None, description="An upstream to ask too, for the whole system's accuracy.")
    worst: Integer = Field(10, ge=0, le=1000, description="Mistakes of each kind to list.")
    seed: Seed = Field(0, description="Of the resampling behind the intervals.")
    output: OutputPath | None = Field(None, description="Default: evaluations/STORE/VERIFIERS, replaced by each run.")

    @field_validator("verifiers", "by", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any, info: ValidationInfo) -> Any:
        """No verifier's name holds a comma."""
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            return names
        parts = (part.strip() for name in names for part in (name.split(",") if info.field_name != "by" else [name]))
        return list(dict.fromkeys(parts))

    @model_validator(mode="after")
    def _the_default_output_is_always_replaced(self) -> Self:
        self.overwrite |= self.output is None
        return self

    def folder(self, data_dir: Path) -> Path:
        """By default, no two stores or lists of verifiers share one."""
        root, store, names = data_dir.resolve(), self.store.resolve(), "+".join(self.verifiers)
        own = store.relative_to(root) if store.is_relative_to(root) else _marked(store.name, store)
        names = names if len(names) <= _LONGEST_NAME else _marked(names, names)
        return self.output or data_dir.absolute() / "evaluations" / own / names

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.folder(data_dir) / name for name in FILES]

    def input_paths(self, data_dir: Path) -> list[Path]:
        return [data_dir / FOLDER / name for name in self.verifiers]

    def load_verifiers(self, data_dir: Path) -> dict[str, Verifier]:
        shelf = Verifiers(data_dir / FOLDER)
        return {name: shelf.get(name) for name in self.verifiers}

    def check(self, context: Context) -> None:
        store = StateStore(self.store)
        common_layers([store])
        if self.fallback:
            upstream(self.fallback, context.settings, "fallback")
        for name, verifier in self.load_verifiers(context.data_dir).items():
            if isinstance(verifier.head, Readout):
                cause = "is a probe for classes or numbers, and this job compares scores for right and wrong"
                raise InvalidInput(f"{name} {cause}. Verifier.score gives its outputs for a store", "verifiers")
            try:
                verifier.check_fits(store)
            except InvalidInput as error:
                raise InvalidInput(f"{name}: {error}", "verifiers") from None


def _marked(name: str, whole: object) -> str:
    digest = hashlib.sha256(str(whole).encode(errors="replace")).hexdigest()[:8]
    return f"{name.encode(errors='replace')[:_LONGEST_NAME].decode(errors='ignore')}-{digest}"
