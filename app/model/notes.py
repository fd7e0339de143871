"""What one start has learned of a model, kept so that the next need not learn it again."""

import logging
import os
from collections.abc import Callable, Sequence
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from ..core.errors import one_line
from ..core.files import atomic_write

logger = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parents[1]
_CODE = ("model", "engine", "service/model.py")
_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "numba", "llvmlite")
_CPU_VARIABLES = ("NUMBA_CPU", "LASTTOKEN_AMX")


class Notes:
    """A note holds for exactly these files and options, this code, these libraries and this CPU. Any may be deleted."""

    def __init__(self, subject: Any, files: Any) -> None:
        """`subject` is the model and its options, and `files` tells that model's versions apart."""
        self._stem = Path(constants.HF_ASSETS_CACHE, "lasttoken", _digest(subject)[:32])
        code = [path for part in _CODE for path in (_PACKAGE / part, *sorted((_PACKAGE / part).rglob("*.py")))]
        overrides = sorted((name, value) for name, value in os.environ.items() if name.startswith(_CPU_VARIABLES))
        self._conditions = _digest(
            files,
            sha256(b"".join(path.read_bytes() for path in code if path.is_file())).hexdigest(),
            list(map(_version, _LIBRARIES)),
            (sorted(torch.cpu.get_capabilities().items()), overrides),
        )

    def has(self, name: str) -> bool:
        return os.access(self._stem.with_suffix(f".{name}"), os.R_OK)

    def read(self, name: str, classes: Sequence[Callable[..., Any]]) -> Any:
        """None if there is no such note. It is made of tensors, plain values and those classes."""
        try:
            with torch.serialization.safe_globals([*classes, frozenset]):
                conditions, note = torch.load(self._stem.with_suffix(f".{name}"), weights_only=True)
        except Exception:  # missing, cut short, or of other code
            return None
        return note if conditions == self._conditions else None

    def write(self, name: str, note: Any) -> None:
        try:
            with atomic_write(self._stem.with_suffix(f".{name}")) as file:
                torch.save((self._conditions, note), file)
        except (OSError, RuntimeError) as error:
            logger.info("The next start will be as slow as this one: %s", one_line(error))


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _digest(*values: Any) -> str:
    return sha256(repr(values).encode()).hexdigest()
