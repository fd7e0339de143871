"""How a scored request differs from the way its verifier's training answers were asked for."""

import json
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from ..api.messages import Message
from ..api.request import Parameters, PredictRequest
from ..api.sampling import Options
from ..model.text import TextCodec
from ..verifier.recipe import Recipe
from ..verifier.verifier import Verifier

_OFF: dict[str, Any] = {
    **{option.name: option.default for option in fields(Options) if option.name != "temperature"},
    **dict.fromkeys(("truncate", "stop_token_ids", "ignore_eos")),
}
_SHAPE_A_DRAW = ("top_k", "top_p", "min_p", "typical_p")
_SHOWN, _NAMED = 60, 5  # characters of a value, and template variables


def departure_warnings(request: PredictRequest, name: str, verifier: Verifier, codec: TextCodec) -> list[str]:
    if not (verifier.recipe and (found := departures(request, verifier, codec))):
        return []
    return [
        f"This request departs from the recipe of the verifier {name}, so its scores may mislead: "
        f"{'; '.join(found)}. GET /verifiers/{name} shows the recipe."
    ]


def departures(request: PredictRequest, verifier: Verifier, codec: TextCodec) -> list[str]:
    recipe, parameters = verifier.recipe, request.parameters
    assert recipe
    answering = parameters.mode != "embed" or parameters.answers is not None
    found = []
    if verifier.trained_on and answering == (verifier.trained_on == "texts"):
        found.append(f"it was trained on {verifier.trained_on}, and these are {'answers' if answering else 'texts'}")
    turns = verifier.trained_on != "texts" and codec.has_template and recipe.chat is not False
    takes_turns = answering and codec.has_template and parameters.chat is not False
    for item in request.items:
        found += _of_input(item, recipe, codec, turns, takes_turns)
    if answering and turns:
        ours, recipes = _variables(parameters), _variables(recipe)
        found += [each for key in ours | recipes for each in _differing(key, ours.get(key), recipes.get(key))][:_NAMED]
        found += ["tools are offered"] * bool(parameters.tools)
    if parameters.mode != "embed" and verifier.trained_on == "generated answers":
        found += _of_sampling(parameters, recipe)
    elif answering and parameters.stop:
        found += _differing("stop", _in_force(parameters, "stop"), _in_force(recipe, "stop"))
    return list(dict.fromkeys(found))


def _of_input(item: Any, recipe: Recipe, codec: TextCodec, turns: bool, takes_turns: bool) -> Iterator[str]:
    """`turns` is whether the recipe goes through the chat template, and `takes_turns` whether a string does here."""
    if isinstance(item[0], Message):
        *before, text = (message.for_template()["content"] for message in item)
        system = before.pop(0) if before and item[0].role == "system" else None
        in_chat, in_template = True, recipe.wraps(text)
        if before and "messages" not in recipe.from_rows:
            yield "a conversation has earlier turns"
    else:
        text = item if isinstance(item, str) else codec.decode_known(item)
        rendered = codec.is_templated(text)
        in_chat = rendered or (takes_turns and isinstance(item, str))
        in_template = recipe.wraps(text, inside=rendered or not isinstance(item, str))
        system = recipe.system_prompt if rendered and (recipe.system_prompt or "") in text else None
    if not in_template:
        yield "an input is not inside the prompt_template"
    yield from _differing("chat", in_chat, turns)
    if "system" not in recipe.from_rows:
        yield from _differing("system_prompt", system, recipe.system_prompt)


def _of_sampling(parameters: Parameters, recipe: Recipe) -> Iterator[str]:
    """The greedy answer is part of every recipe, and what only shapes a draw does not touch it."""
    if parameters.sampling_temperature:
        yield from _differing("temperature", parameters.sampling_temperature, recipe.sampling_temperature)
    yield from _differing("max_new_tokens", parameters.max_new_tokens, recipe.max_new_tokens)
    yield from _differing("response_format", parameters.answer_schema, recipe.answer_schema)
    for name in _OFF:
        if parameters.sampling_temperature or name not in _SHAPE_A_DRAW:
            yield from _differing(name, _in_force(parameters, name), _in_force(recipe, name))


def _in_force(options: Parameters | Recipe, name: str) -> Any:
    value = getattr(options, name)
    if not value or value == _OFF[name] or (name, value) == ("top_k", -1):
        return None
    return sorted(set(value)) if isinstance(value, list) else value


def _variables(options: Parameters | Recipe) -> dict[str, Any]:
    thinking = {} if options.enable_thinking is None else {"enable_thinking": options.enable_thinking}
    return (options.chat_template_kwargs or {}) | thinking


def _differing(name: str, ours: Any, recipes: Any) -> list[str]:
    return [] if ours == recipes else [f"{name:.{_SHOWN}} is {_shown(ours)}, and the recipe's is {_shown(recipes)}"]


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value[:_SHOWN] if isinstance(value, str) else value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
