"""The results file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lasttoken.core.errors import InvalidInput

from .plan import Plan, Record

FORMAT_VERSION = 2


@dataclass
class Results:
    machine: str
    plan: dict[str, Any]
    records: list[Record] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)  # parts taken from a later run

    def of(self, kind: str, **fields: Any) -> list[Record]:
        wanted = fields | {"kind": kind}
        return [record for record in self.records if wanted.items() <= record.items()]

    def add(self, record: Record) -> None:
        """A contender's result on a workload replaces the one of its earlier rounds."""
        earlier = self.of("speed", part=record["part"], workload=record.get("workload"))
        self.records[:] = [old for old in self.records if old not in earlier or record["kind"] != "speed"] + [record]

    def save(self, path: Path) -> None:
        saved = {"format_version": FORMAT_VERSION} | asdict(self)
        for record in saved["records"]:
            record.pop("samples", None)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(saved, default=str))
        partial.replace(path)

    def update(self, later: "Results") -> None:
        """A later run's results replace those of the same part and workload."""
        for name in ("model", "data", "share", "max_new_tokens", "avx2", "random_weights"):
            if self.plan[name] != later.plan[name]:
                raise InvalidInput(f"The runs differ in {name}: {self.plan[name]} and {later.plan[name]}")
        if self.machine != later.machine:
            raise InvalidInput(f"The runs are from different machines: {self.machine} and {later.machine}")
        redone = {(record["part"], workload) for record in later.records for workload in (record.get("workload"), None)}
        self.records = [old for old in self.records if (old["part"], old.get("workload")) not in redone] + later.records
        self.replaced = sorted({*self.replaced, *(part for part, _ in redone)})


def load_results(path: Path) -> Results:
    try:
        saved = json.loads(path.read_bytes())
        version = saved.pop("format_version")
        if version == 1:
            share = 0.25 if saved["plan"].pop("quick") else 1
            saved["plan"] = asdict(Plan(share=share, one_at_a_time=True)) | saved["plan"]
        if version in (1, FORMAT_VERSION):
            return Results(**saved)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} is not a results file: {error!r}") from None
    raise InvalidInput(f"{path} has format version {version}, and this benchmark reads up to {FORMAT_VERSION}")
