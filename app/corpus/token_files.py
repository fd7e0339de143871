"""The files of a tokenized corpus, which all start with one prefix."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.files import read_manifest, write_manifest

FORMAT = "lasttoken-tokens"
VERSION = 1


@dataclass(frozen=True)
class TokenFiles:
    prefix: Path

    @property
    def manifest(self) -> Path:
        return self._named(".manifest.json")

    @property
    def ids(self) -> Path:
        return self._named(".ids")

    @property
    def offsets(self) -> Path:
        return self._named(".offsets")

    def shard(self, index: int) -> Path:
        return self._named(f"_{index}.pt")

    def existing(self) -> list[Path]:
        """Whatever any run with this prefix has left, in either format, finished or not; the manifest first."""
        ours = re.compile(re.escape(self.prefix.name) + r"(\.manifest\.json|\.(ids|offsets)(\.part)?|_[0-9]+\.pt)")
        folder = self.prefix.parent
        found = [path for path in folder.iterdir() if ours.fullmatch(path.name)] if folder.is_dir() else []
        return sorted(found, key=lambda path: (path != self.manifest, path))

    def read_manifest(self) -> dict[str, Any]:
        return read_manifest(self.manifest, FORMAT, VERSION)

    def write_manifest(self, content: dict[str, Any]) -> None:
        write_manifest(self.manifest, FORMAT, VERSION, content)

    def _named(self, ending: str) -> Path:
        return self.prefix.with_name(self.prefix.name + ending)
