"""A `/predict` reply as a safetensors file.

Each list of vectors is a float32 matrix under the reply's key, a layer's under `hidden_by_layer.<n>`. With position
`all`, row i is `hidden[offsets[i] : offsets[i + 1]]`. `reply` holds the bytes of all other keys, as JSON.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from safetensors.numpy import load, save

MEDIA_TYPE = "application/x-safetensors"
_LAYER = "hidden_by_layer."


def pack(reply: Mapping[str, Any]) -> bytes:
    """`reply` holds its vectors as arrays."""
    rest = dict(reply)
    states = {"hidden": rest.pop("hidden")} | {_LAYER + n: rows for n, rows in rest.pop("hidden_by_layer", {}).items()}
    tensors = {name: np.vstack(rows) for name, rows in states.items()}
    if "prompt_hidden" in rest:
        tensors["prompt_hidden"] = np.vstack(rest.pop("prompt_hidden"))
    if "positions" in rest:
        tensors["offsets"] = np.cumsum([0, *map(len, rest["positions"])])
    if "details" in rest:
        rest["details"] = rest["details"] | {"hidden": None}
    return save(tensors | {"reply": np.frombuffer(orjson.dumps(rest), np.uint8)})


def unpack(content: bytes) -> dict[str, Any]:
    """The reply, with an array for each row."""
    tensors = load(content)
    reply, offsets = orjson.loads(tensors.pop("reply").tobytes()), tensors.pop("offsets", None)
    for name, matrix in tensors.items():
        rows = list(matrix) if offsets is None or name == "prompt_hidden" else np.split(matrix, offsets[1:-1])
        if name.startswith(_LAYER):
            reply.setdefault("hidden_by_layer", {})[name.removeprefix(_LAYER)] = rows
        else:
            reply[name] = rows
    return reply
