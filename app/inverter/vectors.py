"""Reads the vectors to invert: a `/predict` reply, a JSON vector or list of them, or a `.npy` array."""

import base64
import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import InvalidInput
from ..core.fingerprints import same_model
from .books import Embedder

_FORMS = "a /predict reply, a JSON list of numbers, a list of such lists, or a .npy array"


def read_vectors(content: bytes, origin: Embedder, warn: Callable[[str], None]) -> NDArray[np.float32]:
    """[rows, width]. A reply says where its states come from, and is refused unless that is `origin`."""
    try:
        is_npy = content.startswith(np.lib.format.MAGIC_PREFIX)
        found = np.load(io.BytesIO(content), allow_pickle=False) if is_npy else json.loads(content)
        if isinstance(found, dict):
            found = _states_of(found, origin, warn)
        vectors = np.atleast_2d(found)
    except InvalidInput:
        raise
    except (ValueError, TypeError, EOFError, RecursionError, MemoryError) as error:
        raise InvalidInput(f"The vectors must be {_FORMS}, all of one length: {error}") from None
    if vectors.dtype.kind not in "fiu" or not vectors.size:
        raise InvalidInput(f"The vectors must be {_FORMS}, and hold numbers alone")
    with np.errstate(over="ignore"):
        return vectors.astype(np.float32)


def _states_of(reply: dict[str, Any], origin: Embedder, warn: Callable[[str], None]) -> list[Any]:
    if "hidden" not in reply:
        raise InvalidInput(f"The reply has no hidden states: {json.dumps(reply):.200}")
    if origin.fingerprint and not same_model(reply.get("fingerprint", origin.fingerprint), origin.fingerprint):
        raise InvalidInput(
            f"The states are from {reply.get('model')!a:.200}, and this inverter was trained on those of "
            f"a different model, {origin.model!a}"
        )
    if origin.fingerprint and reply.get("final_norm") is False:
        raise InvalidInput("The states are from before the final norm, and this inverter reads those after it")
    if origin.fingerprint and reply.get("position") == "mean":
        raise InvalidInput("The states are means over their texts, and this inverter reads the last token's")
    if cut := sum(reply.get("hit_cap") or []):
        warn(f"{cut} of the texts were cut off, so what is guessed is the text before the cut.")
    return [np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in reply["hidden"]]
