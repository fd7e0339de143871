"""`tokenize` under the name and argument order that training scripts call it by."""

import os
from typing import Any

from ..context import JobResult
from ..kinds import tokenize


def tokenize_with_overlap(
    input_file: str | os.PathLike[str],
    model_id: str | os.PathLike[str] = ".",
    chunk_size: int = 2000,
    max_length: int = 8192,
    overlap_size: int = 512,
    output_prefix: str | os.PathLike[str] = "data",
    **settings: Any,
) -> JobResult:
    """Writes `<output_prefix>_<i>.pt`. The job's other settings, and `resume`, are keywords."""
    return tokenize(
        input_file=input_file,
        model_id=os.fspath(model_id),
        chunk_size=chunk_size,
        max_length=max_length,
        overlap_size=overlap_size,
        output_prefix=output_prefix,
        **settings,
    )
