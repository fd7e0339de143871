"""One prefix's output and its manifest: whether it can be continued, whether it fits, and how far it is."""

import time
from dataclasses import asdict
from typing import Any

import psutil
from pydantic import TypeAdapter
from rich.filesize import decimal

from ..core.errors import Conflict, TooLarge
from ..core.files import free_bytes
from .batches import CannotContinue, TextRange
from .encoder import Encoder
from .options import TokenizeOptions
from .tally import Tally
from .token_files import TokenFiles
from .windows import Windowing
from .writers import PackedWriter, ResumePoint, ShardWriter, Writer

_NO_EFFECT_ON_IDS = {"input_file", "model_id", "output_prefix", "overwrite", "workers", "check_space"}
_WORK_PER_SAVE = 20


class Output:
    def __init__(self, settings: TokenizeOptions, encoder: Encoder, continuing: bool) -> None:
        self.files = TokenFiles(settings.output_prefix)
        self.windowing = Windowing(settings.max_length, settings.overlap_size, settings.label_overlap, encoder.pad_id)
        self._settings = settings
        self._continuing = continuing
        self._next_save = 0.0
        self._identity = {
            "settings": settings.model_dump(mode="json", exclude=_NO_EFFECT_ON_IDS),
            "tokenizer": {
                "fingerprint": encoder.fingerprint,
                "dtype": encoder.dtype.name,
                "bos_token_id": encoder.bos_id,
                "eos_token_id": encoder.eos_id,
                "pad_token_id": encoder.pad_id,
            },
        }
        checkpoint, entries = self._earlier_run() if continuing else (ResumePoint(TextRange(), Tally()), [])
        self.writer: Writer = (
            PackedWriter(self.files, checkpoint, encoder.dtype)
            if settings.format == "packed"
            else ShardWriter(self.files, checkpoint, entries, self.windowing, settings.chunk_size)
        )
        if not self.writer.is_intact():
            raise CannotContinue("some of its files are missing or cut short")

    def _earlier_run(self) -> tuple[ResumePoint, list[dict[str, Any]]]:
        if not self.files.manifest.exists():
            raise CannotContinue("it has no manifest")
        manifest = self.files.read_manifest()
        for part, values in self._identity.items():
            if changed := [name for name, value in values.items() if manifest[part].get(name) != value]:
                raise CannotContinue(f"it was made with another {changed[0] if part == 'settings' else part}")
        return TypeAdapter(ResumePoint).validate_python(manifest["checkpoint"]), manifest["files"]

    def check_room(self, sample: Tally, scale: float) -> int:
        """Returns the estimate of the whole output's bytes: `scale` times the sample's."""
        estimate = round(self.writer.size(sample) * scale)
        if not self._settings.check_space:
            return estimate
        room = free_bytes(self.files.prefix) + sum(path.lstat().st_size for path in self.files.existing())
        is_padded = self._settings.format == "pt"
        if estimate > room:
            advice = 'Use format "packed", or make room' if is_padded else "Make room"
            raise TooLarge(
                f"The output will take about {decimal(estimate)}, and the disk has room for {decimal(room)}. "
                f"{advice}; if the corpus's start misleads, turn off check_space"
            )
        shard = min(estimate, self.writer.size(Tally(windows=self._settings.chunk_size)))
        if is_padded and shard > psutil.virtual_memory().available:
            raise TooLarge(f"One shard would take {decimal(shard)}, more than the free memory: lower chunk_size")
        return estimate

    def open(self) -> None:
        """The manifest is the first file to go and the first to come, so it never describes another run's shards."""
        if not self._continuing:
            old = self.files.existing()
            if old and not self._settings.overwrite:
                raise Conflict(f"{old[0]} exists already: set overwrite to replace it")
            for path in old:
                path.unlink()
        self.save()
        self.writer.open()

    def save_if_due(self) -> None:
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self, total: Tally | None = None) -> None:
        began = time.monotonic()
        self.writer.sync()
        counts = {name: getattr(total, name) for name in ("documents", "tokens", "windows")} if total else {}
        self.files.write_manifest(
            {
                "complete": total is not None,
                "input_file": str(self._settings.input_file),
                "model_id": self._settings.model_id,
                **self._identity,
                **counts,
                "files": self.writer.entries,
                "checkpoint": asdict(self.writer.checkpoint),
            }
        )
        self._next_save = began + (time.monotonic() - began) * _WORK_PER_SAVE

    def finish(self, total: Tally) -> None:
        self.writer.finish()
        listed = {self.files.manifest.name, *(entry["name"] for entry in self.writer.entries)}
        for path in self.files.existing():
            if path.name not in listed:
                path.unlink()
        self.save(total)
