"""What a model computes, apart from its weights."""

from typing import Any


def describe_config(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in ("rope_parameters", "sliding_window")}
