"""What `collect` takes where the user has said nothing."""

from collections.abc import Mapping
from typing import Any

from ...store.states import Manifest, holds_rows
from ...verifier.recipe import Prompting
from ..context import Context
from .settings import CollectSettings

# Of the model's depth. Whether an answer is right is plainest a little past the middle.
_USEFUL_DEPTHS = (0.5, 0.625, 0.75, 0.875)
_CHECKING_DEPTHS = (0.375, 0.5, 0.625, 0.75)


def with_recipe(settings: CollectSettings, name: str | None, context: Context) -> CollectSettings:
    """Unset settings come from that verifier, or else from the store that is being resumed."""
    known: dict[str, Any] = {"n": min(settings.n, context.settings.max_n)}
    if name:
        known |= _of_verifier(context.predictor.verifier(name))
    if context.resume and not settings.overwrite and holds_rows(settings.output):
        earlier = Manifest.read(settings.output).settings
        known |= {own: earlier[own] for own in ("n", "layers", "grading") if own in earlier}
    unset = {own: value for own, value in known.items() if own not in settings.model_fields_set}
    given = settings.model_dump(exclude_unset=True) | ({"grading": own} if (own := settings.grading_function) else {})
    return CollectSettings.model_validate(unset | given)


def for_the_model(settings: CollectSettings, info: Mapping[str, Any]) -> CollectSettings:
    """To check an answer, a verifier reads each of its tokens, after the whole passage."""
    if settings.mode == "check":
        whole = {"position": "all", "store_dtype": "float16", "max_length": info["context_length"]}
        unset = {name: value for name, value in whole.items() if name not in settings.model_fields_set}
        settings = settings.model_copy(update=unset)
    layers = _useful_layers(settings, info) if settings.layers is None else settings.layers
    return settings.model_copy(update={"layers": layers})


def _useful_layers(settings: CollectSettings, info: Mapping[str, Any]) -> list[int]:
    """The nearest that the engine can give. A state for each token is large, so there it is one layer."""
    *inner, last = sorted(info["layers_on_offer"])
    depths: tuple[float, ...] = _USEFUL_DEPTHS[1:2] if settings.position == "all" else _USEFUL_DEPTHS
    depths = _CHECKING_DEPTHS if settings.mode == "check" else depths
    inner = [layer for layer in inner if layer]
    return sorted({min(inner, key=lambda layer: abs(layer - depth * last)) for depth in depths if inner})


def _of_verifier(described: Mapping[str, Any]) -> dict[str, Any]:
    recipe = {own: value for own, value in (described["recipe"] or {}).items() if own in Prompting.model_fields}
    states = {own: described[own] for own in ("position", "final_norm") if own in described}
    states |= {"position": "all"} if described.get("token_scores") else {}
    states |= {"mode": "check", "position": "all"} if described.get("mode") == "check" else {}
    return recipe | states | {"layers": described.get("layers") or [described["layer"]]}
