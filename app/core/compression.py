"""Files whose name ends in `.gz` or `.zst`."""

import gzip
import zlib
from pathlib import Path
from typing import Any, BinaryIO

COMPRESSED = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
DAMAGED = (OSError, EOFError, zlib.error)
"""What reading a damaged one raises."""


def inner_suffix(path: Path) -> str:
    """Of `a.CSV.gz`, `.csv`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def decompressed(stored: BinaryIO) -> Any:
    """A binary file of what `stored` holds."""
    match COMPRESSED.get(Path(stored.name).suffix.lower()):
        case "gzip":
            return gzip.GzipFile(fileobj=stored)
        case "zstd":
            import pyarrow as pa

            return pa.CompressedInputStream(stored, "zstd")
    return stored
