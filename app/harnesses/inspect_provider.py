"""Inspect's `lasttoken/<model>` provider, which keeps the state and the cap flag in the output's metadata."""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="lasttoken")
def lasttoken() -> type[ModelAPI]:
    # Inspect loads every entry point at start, also where the openai package is missing.
    from .inspect_model import LasttokenAPI

    return LasttokenAPI
