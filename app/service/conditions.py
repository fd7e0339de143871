"""A request beside a recipe: what the recipe fills in, and where the two differ."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from ..api.options import Conditions, DrawOptions, PruneOptions
from ..api.request import Parameters
from ..api.sampling import Options
from ..core.strict import parse
from ..model.text import TextCodec

_OFF = {option.name: option.default for option in fields(Options)}
_OF_A_DRAW = {*DrawOptions.model_fields, *PruneOptions.model_fields}
_SHOWN = 60  # characters of a value


class Departure(NamedTuple):
    name: str  # of the option
    ours: Any
    recipes: Any

    @property
    def keeps_a_score(self) -> bool:
        """Whether it only changes which answer comes. After any other, the states are of another kind."""
        return self.name in {*_OF_A_DRAW, "truncate", "max_length"} - {"stop", "response_format"}

    def __str__(self) -> str:
        return f"{self.name} is {_shown(self.ours)}, and the recipe's is {_shown(self.recipes)}"


def conditions_of(options: Mapping[str, Any]) -> Conditions:
    return parse(Conditions, {name: value for name, value in options.items() if name in Conditions.model_fields})


def filled(parameters: Parameters, recipe: Conditions) -> Parameters:
    """With the recipe's value for each option that the request leaves unset."""
    given = parameters.model_fields_set | ({"temperature"} if parameters.do_sample is not None else set())
    options = {name: getattr(recipe, name) for name in recipe.model_fields_set - given}
    if "enable_thinking" in parameters.chat_template_kwargs:
        options.pop("enable_thinking", None)
    if not options.get("prune", parameters.prune):
        options.pop("prune_horizon", None)
    options["chat_template_kwargs"] = recipe.chat_template_kwargs | parameters.chat_template_kwargs
    return parameters.model_copy(update=options)


def departures(ours: Conditions, recipe: Conditions, codec: TextCodec, generates: bool) -> list[Departure]:
    """Every option of `Conditions` is compared, so one that is added there cannot be forgotten here."""
    first, second = _in_force(ours, codec, generates), _in_force(recipe, codec, generates)
    return [Departure(name, first[name], second[name]) for name in first if first[name] != second[name]]


def _in_force(options: Conditions, codec: TextCodec, generates: bool) -> dict[str, Any]:
    """One spelling for each effect."""
    values = options.model_dump(include=set(Conditions.model_fields))
    variables = values["chat_template_kwargs"]
    thinking = variables.pop("enable_thinking", None)
    opens_turn = options.add_generation_prompt
    for name, value in values.items():
        if value in ([], {}) or value == _OFF.get(name):
            values[name] = None
    values |= {
        "temperature": options.sampling_temperature,
        "do_sample": None,
        "top_k": None if values["top_k"] == -1 else values["top_k"],
        "stop": sorted(set(options.stop)) or None,
        "stop_token_ids": sorted(set(options.stop_token_ids or ())) or None,
        "ignore_eos": bool(options.ignore_eos),
        "response_format": options.answer_schema,
        "chat": codec.has_template if options.chat is None else options.chat,
        "enable_thinking": thinking if options.enable_thinking is None else options.enable_thinking,
        "add_generation_prompt": opens_turn is not False,
    }
    idle = {"max_length"} if generates else _OF_A_DRAW - {"stop"}
    return {name: value for name, value in values.items() if name not in idle}


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
