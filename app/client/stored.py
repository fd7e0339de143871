"""A `/predict` reply's states, as a store takes them."""

from collections.abc import Mapping
from typing import Any

from ..store.states import Origin
from ..store.writer import States
from .vectors import as_matrix


def origin_of(reply: Mapping[str, Any]) -> Origin:
    """Of all tokens, the one that stands for the row is the final one."""
    return Origin.model_validate({**reply, "position": "final"} if reply.get("position") == "all" else reply)


def states_of(reply: Mapping[str, Any]) -> States:
    origin = origin_of(reply)
    by_layer = {int(layer) % (origin.layer + 1): rows for layer, rows in reply.get("hidden_by_layer", {}).items()}
    by_layer[origin.layer] = reply["hidden"]
    prompts = as_matrix(reply["prompt_hidden"]) if "prompt_hidden" in reply else None
    return States(
        origin,
        {
            layer: list(map(as_matrix, rows)) if reply["position"] == "all" else as_matrix(rows)
            for layer, rows in by_layer.items()
        },
        None if prompts is None else prompts.repeat(len(reply["hidden"]) // len(prompts), axis=0),
    )
