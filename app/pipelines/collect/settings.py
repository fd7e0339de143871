from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from ...api.options import StateOptions
from ...core.errors import InvalidInput, TooLarge
from ...core.strict import FilledText, Integer, Number, Seed
from ...data.dataset import Dataset
from ...data.examples import Example, read_examples
from ...grading.grader import TakesGradingFunction
from ...store.states import GREEDY, ROWS, StoreDtype
from ...upstream.client import upstream
from ...verifier.recipe import Mode, Prompting
from ...verifier.versions import check_name
from ..context import Context
from ..job_settings import DatasetName, InputPath, JobSettings, OutputPath

VerifierName = Annotated[str, AfterValidator(check_name)]

# A server checks in its own process, where reading a large file would hold up its requests.
_CHEAP_TO_READ_BYTES, _CHEAP_TO_OPEN_BYTES = 2**18, 2**24
_LEADING = ["input_file", "traffic", "output", "recipe_of", "columns", "prompt_template", "max_new_tokens", "preview"]


class CollectSettings(TakesGradingFunction, Prompting, StateOptions, Dataset, JobSettings):
    model_config = ConfigDict(json_schema_extra={"leading": [*_LEADING]})

    input_file: InputPath | None = Field(None, description="JSON, JSONL, CSV, TSV, xlsx or Parquet.")
    dataset: DatasetName | None = Field(None, description="A Hub dataset's id, in place of input_file.")
    traffic: bool = Field(False, description="Ask the questions that the server recorded, in place of input_file.")
    traffic_of: VerifierName | None = Field(None, description="Only those that went to this verifier.")
    traffic_days: Number | None = Field(None, gt=0, le=1e5, description="Only those of the last so many days.")
    output: OutputPath = Field(description="The state store's folder.")
    recipe_of: VerifierName | None = Field(None, description="Take unset settings and layers from this verifier.")
    mode: Literal["generate", "embed", "check"] | None = Field(  # type: ignore[assignment]
        None, description="Default: embed the rows that have a label, and generate the rest. check keeps every token."
    )
    references_from: FilledText | None = Field(None, description="An upstream that answers rows with no references.")
    make_examples: bool = Field(False, description="For check mode: make right and wrong answers from the passages.")
    preview: bool = Field(False, description="Only check the rows, and show the first prompts and references.")
    trial: bool = Field(True, description="Try a few rows first, and stop if nothing could be learnt from them.")
    n: Integer = Field(8, ge=1, description="Answers per question. At temperature 0 the default is 1.")
    seed: Seed = Field(0, description="With the row's and the sample's number, it fixes each sample.")
    concurrency: Integer = Field(8, ge=1, le=256, description="Requests in flight, of about 32 samples each.")
    layers: list[Integer] | None = Field(  # type: ignore[assignment]
        None, description="To keep beside the last. Default: four middle ones."
    )
    store_dtype: StoreDtype = Field("float32", description="float16 halves the store.")

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        implied: dict[str, Any] = {"output": "preview"} if data.get("preview") else {}  # it is not written
        implied |= {"mode": "check"} if data.get("make_examples") else {}
        implied |= {"n": 1} if data.get("temperature") == 0 else {}
        implied |= {"traffic": True} if data.keys() & {"traffic_of", "traffic_days"} else {}
        implied |= {"skip_bad_rows": True} if (implied | data).get("traffic") else {}  # nobody can mend a recording
        return super().respelt(implied | data)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if sum(map(bool, (self.input_file, self.dataset, self.traffic))) != 1:
            raise ValueError("give one of input_file, dataset and traffic")
        if self.make_examples and self.mode != "check":
            raise ValueError("make_examples needs the mode check")
        if self.subset and not self.dataset:
            raise ValueError("subset needs dataset")
        return self

    @property
    def needs_references(self) -> bool:
        return not (self.grading_function or self.references_from or self.judge or self.make_examples)

    @property
    def receipts(self) -> Path:
        """What upstreams have replied so far. It lies beside the store, since the trial comes before that is made."""
        return self.output.with_name(f".{self.output.name}.receipts")

    def as_dataset(self) -> Dataset:
        """Answers that are yet to be made are not looked for in the file."""
        return self.model_copy(update={"mode": "generate"}) if self.make_examples else self

    def samples_for(self, example: Example) -> int:
        return self.n if example.kind == "generate" else 1

    def parameters(self, mode: Mode) -> dict[str, Any]:
        states = self.model_dump(include=set(StateOptions.model_fields), exclude_none=True)
        return {**super().parameters(mode), **states, "logprobs": True, "encoding": "base64"}

    def greedily(self) -> Self:
        """The settings of the store of greedy answers that lies inside a store of sampled ones."""
        return self.model_copy(update={"n": 1, "temperature": 0, "output": self.output / GREEDY})

    def output_paths(self, data_dir: Path) -> list[Path]:
        return [] if self.preview else [self.output]

    def check(self, context: Context) -> None:
        if self.n > context.settings.max_n and "n" in self.model_fields_set:
            raise TooLarge(f"n is {self.n}, and the limit is {context.settings.max_n}")
        holds_input = self.input_file and self.input_file.resolve() == self.output.resolve() / ROWS
        if not self.preview and (self.output.is_file() or holds_input):
            raise InvalidInput(f"output must be a folder of its own, and {self.output} is a file or the input's store")
        if self.references_from:
            upstream(self.references_from, context.settings, field="references_from")
        self.grader(context.settings)
        if self.input_file and not self.recipe_of and (size := self.input_file.stat().st_size) < _CHEAP_TO_OPEN_BYTES:
            for _ in read_examples(self.as_dataset()):
                if size > _CHEAP_TO_READ_BYTES:
                    break
