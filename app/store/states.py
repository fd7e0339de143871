"""The state store: a folder of answers, their labels and their states.

`rows.jsonl` holds a line per sample, and `layer_<n>.f32` and `prompt.f32` a little-endian float32 row per sample.
`tokens_<n>.f32`, where tokens are kept, holds a row per token. In 16 bits, layers and tokens end in `.f16`.
The files only grow. `manifest.json` says how much of each is valid, so what a killed writer left behind is never read.
Where the answers were sampled, `greedy/` is a store of its own, with the greedy answer to each of the same questions.
"""

import builtins
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from ..api.options import Position
from ..core.errors import InvalidInput
from ..core.files import MANIFEST, read_manifest, write_manifest
from ..core.fingerprints import same_model
from ..core.strict import describe
from ..data.question import as_field
from ..data.tables import column_key
from ..data.template import upgraded_template
from .sample import Sample

if TYPE_CHECKING:
    import pandas as pd

FORMAT, VERSION = "lasttoken state store", 3
ROWS, PROMPT, GREEDY, SKIPPED = "rows.jsonl", "prompt.f32", "greedy", "skipped.jsonl"
TRAFFIC = ".traffic.json"  # the recordings that an unfinished store is being collected from
MARK_EVERY = 4096
FLOAT = np.dtype("<f4")
StoreDtype = Literal["float32", "float16"]


def layer_file(layer: int | str, dtype: StoreDtype = "float32", *, tokens: bool = False) -> str:
    return f"{'tokens' if tokens else 'layer'}_{layer}.f{dtype[-2:]}"


def file_dtype(name: str) -> np.dtype[Any]:
    return np.dtype("<f2") if name.endswith(".f16") else FLOAT


def kept_tokens(length: int, every: int) -> list[int]:
    """Which of an answer's tokens a store keeps, counted from 1."""
    return [*range(every, length, every), length] if length else []


class Origin(BaseModel):
    """Which vector of which model. The fields are those of a `/predict` reply."""

    model: str
    fingerprint: str
    dtype: str
    position: Position
    final_norm: bool
    layer: int = Field(description="The model's last.")

    def differs_from(self, other: "Origin") -> str | None:
        """Why states of the two cannot be mixed. A model's name says nothing."""
        if not same_model(self.fingerprint, other.fingerprint):
            return f"different models, {self.model} ({self.fingerprint}) and {other.model} ({other.fingerprint})"
        for name in ("position", "final_norm", "dtype"):
            if getattr(self, name) != getattr(other, name):
                return f"different {name}, {getattr(self, name)} and {getattr(other, name)}"
        return None


class Extent(BaseModel):
    """The valid start of a file. CRC-32, since it can be continued as the file grows."""

    bytes: int = 0
    crc32: int = 0

    def extend(self, data: builtins.bytes) -> None:
        self.bytes, self.crc32 = self.bytes + len(data), zlib.crc32(data, self.crc32)


class Manifest(BaseModel):
    identity: str = Field(
        default_factory=lambda: uuid.uuid4().hex, description="Another store under the same name has another."
    )
    complete: bool = False
    rows: int = Field(0, ge=0)
    width: int = Field(0, ge=0)
    layers: list[int] = []
    store_dtype: StoreDtype = "float32"
    every: int = Field(0, ge=0, description="Each sample's k-th, 2k-th, ... and last token are kept. 0 keeps none.")
    origin: Origin | None = None
    settings: dict[str, Any] = {}
    cursor: dict[str, Any] = Field({}, description="Where its writer would go on.")
    files: dict[str, Extent] = {}
    marks: list[int] = Field([], description=f"Where every {MARK_EVERY}th row starts, as far as that is known.")
    right: int | None = Field(None, description="Rows with that label. Unset, they were not counted.")
    wrong: int | None = None
    corrections: dict[int, Literal[0, 1] | None] = Field({}, description="By row: labels that replace the file's.")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(_upgraded(read_manifest(folder / MANIFEST, FORMAT, VERSION)))
        except ValidationError as error:
            raise InvalidInput(f"{folder / MANIFEST} is damaged: {describe(error.errors())}") from None

    def write(self, folder: Path) -> None:
        write_manifest(folder / MANIFEST, FORMAT, VERSION, self.model_dump(mode="json"))

    def sample(self, row: int, line: bytes) -> Sample:
        sample = Sample.model_validate_json(line)
        if row in self.corrections:
            sample.correct(self.corrections[row])
        if sample.item is None:
            self._upgrade(sample)
        return sample

    def add(self, sample: Sample) -> bytes:
        """Accounts for one more row, and gives its line."""
        line = sample.line()
        if self.rows == len(self.marks) * MARK_EVERY:
            self.marks.append(self.files[ROWS].bytes)
        self.files[ROWS].extend(line)
        self.rows += 1
        self.count(sample.label, 1)
        return line

    def _upgrade(self, sample: Sample) -> None:
        """Fills in what a row of version 1 or 2 does not say, from the settings that it was collected with."""
        stem, slash, ending = sample.id.rpartition("/")
        is_numbered = bool(slash) and ending.isdecimal() and self.settings.get("n", 2) > 1
        if sample.generated is None and "prompt_template" in self.settings:
            sample.generated = sample.question is not None and (self.settings.get("mode") == "generate" or is_numbered)
        is_drawn = sample.generated is not False and (is_numbered or (bool(slash) and ending == GREEDY))
        sample.item = stem if is_drawn else sample.id
        if sample.prompt_digest and sample.columns and not sample.fields:
            names = set(map(column_key, self.settings.get("from_rows", []))) - {"choices", "system", "messages"}
            kept = {column_key(name): value for name, value in sample.columns.items()}
            sample.fields = {name: as_field(name, kept[name]) for name in sorted(names & kept.keys())} or None

    def count(self, label: int | None, change: int) -> None:
        if self.right is not None and self.wrong is not None:
            self.right, self.wrong = self.right + change * (label == 1), self.wrong + change * (label == 0)


def _upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 have no identity, so their content stands for it."""
    if "identity" in manifest or not isinstance(settings := manifest.get("settings", {}), dict):
        return manifest
    content = json.dumps([manifest.get("files"), settings], sort_keys=True)
    if isinstance(template := settings.get("prompt_template"), str):
        settings = settings | {"prompt_template": upgraded_template(template, settings.get("from_rows", []))}
    return manifest | {"identity": hashlib.sha256(content.encode()).hexdigest()[:32], "settings": settings}


def is_store(folder: Path) -> bool:
    """Even a damaged one, or one of a newer version."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            start = file.read(2**16)
    except OSError:
        return False
    return FORMAT.encode() in start or ((folder / ROWS).exists() and any(folder.glob(layer_file("*"))))


def own_files(folder: Path) -> list[Path]:
    """The files that go when the store is replaced."""
    states = [layer_file("*", dtype, tokens=tokens) for dtype in get_args(StoreDtype) for tokens in (False, True)]
    return [path for name in (ROWS, PROMPT, SKIPPED, TRAFFIC, *states) for path in folder.glob(name)]


def holds_rows(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and Manifest.read(folder).origin is not None


class StateStore:
    """`StateStore(path).hidden` is the last layer as a read-only, memory-mapped `[rows, width]` array."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = Manifest.read(self.path)
        if self.manifest.origin is None or not self.manifest.rows:
            raise InvalidInput(f"The state store {self.path} has no rows yet")
        self.origin: Origin = self.manifest.origin

    def __len__(self) -> int:
        return self.manifest.rows

    def __iter__(self) -> Iterator[Sample]:
        self.verify(ROWS)
        with (self.path / ROWS).open("rb") as file:
            yield from map(self.manifest.sample, range(len(self)), file)

    @property
    def identity(self) -> str:
        return self.manifest.identity

    @property
    def layers(self) -> list[int]:
        return self.manifest.layers

    @cached_property
    def samples(self) -> list[Sample]:
        return list(self)

    @property
    def labels(self) -> NDArray[np.float32]:
        """1 or 0, and NaN where a sample has none."""
        return np.array([sample.label for sample in self.samples], dtype=np.float32)

    @property
    def hidden(self) -> NDArray[np.float32]:
        return self.layer(-1)

    @property
    def prompt_hidden(self) -> NDArray[np.float32] | None:
        """The last layer at the end of each sample's prompt."""
        return self._mapped(PROMPT) if PROMPT in self.manifest.files else None

    @property
    def greedy(self) -> "StateStore | None":
        """The greedy answers to the questions that were sampled for."""
        folder = self.path / GREEDY
        return StateStore(folder) if holds_rows(folder) and not folder.is_symlink() else None

    def layer(self, layer: int) -> NDArray[np.float32]:
        """Numbered as transformers' `hidden_states`, negatives allowed."""
        return self._mapped(self.file(layer))

    @cached_property
    def token_offsets(self) -> NDArray[np.int64]:
        """Sample i's tokens are `tokens(layer)[token_offsets[i] : token_offsets[i + 1]]`."""
        if not (every := self.manifest.every):
            raise InvalidInput(f"{self.path} has no states of tokens: collect it with position all")
        return np.cumsum([0, *(-(-sample.n_tokens // every) for sample in self.samples)])

    def tokens(self, layer: int = -1) -> NDArray[np.float32]:
        """The kept tokens of all samples, end to end."""
        return self._mapped(self.file(layer, tokens=True), int(self.token_offsets[-1]))

    def file(self, layer: int, *, tokens: bool = False) -> str:
        number = layer + self.origin.layer + 1 if layer < 0 else layer
        if number not in self.layers:
            raise InvalidInput(f"{self.path} has no layer {layer}; it holds {self.layers}")
        return layer_file(number, self.manifest.store_dtype, tokens=tokens)

    @property
    def state_files(self) -> list[str]:
        """Those of the manifest's files that can be this store's."""
        own = (self.file(layer, tokens=tokens) for layer in self.layers for tokens in (False, True))
        return [name for name in (PROMPT, *own) if name in self.manifest.files]

    def to_pandas(self, layers: Sequence[int] = ()) -> "pd.DataFrame":
        """A row per sample, with the dataset's other columns. Each of `layers` adds a column of vectors."""
        from .frames import to_pandas

        return to_pandas(self, layers)

    def to_parquet(self, path: str | os.PathLike[str], layers: Sequence[int] = ()) -> None:
        """The same as a file."""
        from .frames import to_parquet

        to_parquet(self, Path(path), layers)

    def verify(self, name: str) -> None:
        """Checks one file against the manifest's checksum."""
        extent, crc32 = self.manifest.files.get(name, Extent()), 0
        with self.whole(name).open("rb") as file:
            while block := file.read(min(2**20, extent.bytes - file.tell())):
                crc32 = zlib.crc32(block, crc32)
        if crc32 != extent.crc32:
            raise InvalidInput(f"{self.path / name} is damaged: its checksum differs from the manifest's")

    def _mapped(self, name: str, rows: int | None = None) -> NDArray[np.float32]:
        shape, dtype = (len(self) if rows is None else rows, self.manifest.width), file_dtype(name)
        path = self.whole(name, shape[0] * shape[1] * dtype.itemsize)
        return np.memmap(path, dtype, "r", shape=shape) if shape[0] else np.empty(shape, dtype)

    def whole(self, name: str, size: int | None = None) -> Path:
        """One of its files, once it is seen to be all there."""
        path, size = self.path / name, self.manifest.files.get(name, Extent()).bytes if size is None else size
        if path.is_symlink() or not path.is_file() or path.stat().st_size < size:
            raise InvalidInput(f"{path} is missing, a link, or shorter than the {size} bytes that the manifest lists")
        return path


def common_layers(stores: Sequence[StateStore]) -> list[int]:
    """The layers that all of them hold, if they are finished and their states can be mixed."""
    for store in stores:
        if not store.manifest.complete:
            raise InvalidInput(f"{store.path} is not finished: resume the run that writes it")
    # Each pair, since a fingerprint with no description matches two that differ.
    for first, second in combinations(stores, 2):
        if difference := first.origin.differs_from(second.origin):
            raise InvalidInput(f"{first.path} and {second.path} cannot be mixed: {difference}")
    return sorted(set.intersection(*(set(store.layers) for store in stores)))
