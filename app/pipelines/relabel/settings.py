from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from ...core.errors import Conflict, InvalidInput
from ...data.cells import LabelKind
from ...data.dataset import TableSettings
from ...grading.grader import Grading, TakesGradingFunction
from ...store.states import GREEDY, StateStore, common_layers, is_store
from ..context import Context
from ..job_settings import InputPath, JobSettings, OutputPath


class RelabelSettings(TakesGradingFunction, TableSettings, JobSettings):
    model_config = ConfigDict(json_schema_extra={"leading": ["store", "output", "labels_file", "grading"]})

    store: InputPath = Field(description="The state store to judge again.")
    output: OutputPath = Field(description="The new store's folder; with overwrite it may be the same.")
    labels_file: InputPath | None = Field(None, description="A table with the columns id and label.")
    grading: Grading | None = Field(None, description="Grades each answer again against its references.")
    references_file: InputPath | None = Field(
        None, description="For grading: a dataset whose answers replace the stored references, by id."
    )
    label_kind: LabelKind | None = Field(None, description="What labels_file holds. Default: as the store.")

    @model_validator(mode="after")
    def _has_one_source_of_labels(self) -> Self:
        if (self.labels_file is None) == (self.grading is None):
            raise ValueError("give labels_file or grading, and not both")
        if self.labels_file and self.references_file:
            raise ValueError("references_file needs grading")
        return self

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [self.output]

    def check(self, context: Context) -> None:
        store, output = StateStore(self.store), self.output.resolve()
        common_layers([store])
        self.grader(context.settings)
        if self.store.resolve() in output.parents or (output.name == GREEDY and is_store(output.parent)):
            raise InvalidInput(f"{self.output} lies inside a store", "output")
        if output.is_file() or (output.is_dir() and any(output.iterdir()) and not is_store(output)):
            raise Conflict(f"{self.output} is in the way, and is not a state store")
        if is_store(output) and not self.overwrite:  # a resumed run may find its own finished work
            found = StateStore(output).manifest.files
            if output == self.store.resolve() or any(
                found.get(f) != store.manifest.files[f] for f in store.state_files
            ):
                raise Conflict(f"{self.output} exists already: set overwrite to replace it")
