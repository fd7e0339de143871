"""Cells and tables."""

from collections.abc import Iterable, Sequence

from ..contenders import CONTENDERS
from ..plan import Record
from ..results import Results
from ..workloads import ALL_NAMES

_LABELS = {
    "lasttoken-float32": "lasttoken",  # a row's precision stands beside its label
    "lasttoken-int8": "lasttoken",
    "libllama": "llama.cpp's library",
    "libllama-q8": "llama.cpp's library",
    "lasttoken-no-speculation": "lasttoken, speculation off",
    "released": "the other checkout",
    "engine": "lasttoken, in process",
    "lasttoken-vllm": "lasttoken on vLLM",
    "vllm": "vLLM",
    "careful": "careful transformers",
    "openvino": "OpenVINO GenAI",
}

Speeds = dict[str, dict[str, Record]]  # by contender, then workload


def label(part: str) -> str:
    return _LABELS.get(part, part)


def speeds(results: Results) -> Speeds:
    found = {name: {record["workload"]: record for record in results.of("speed", part=name)} for name in CONTENDERS}
    return {name: records for name, records in found.items() if records}


def timed_workloads(results: Results) -> list[str]:
    return [name for name in ALL_NAMES if results.of("speed", workload=name)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Nothing at all when there are no rows."""
    body = list(rows)
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 100 else f"{tokens_per_second:.1f}"


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f}"
