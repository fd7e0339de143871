"""Turns the fields of a pydantic model into a command's options."""

import inspect
import json
from collections.abc import Callable, Collection
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ..core.errors import InvalidInput

Command = Callable[..., Any]
ServerUrl = Annotated[str | None, typer.Option(help="The server. Default: this machine, at LASTTOKEN_PORT or 8000.")]


def options_from(model: type[BaseModel], only: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Decorates `def command(own_option, ..., **values)`, which receives just the options that were given.

    Validation and defaults stay with the model. A list is a repeated option; a mapping or a nested model is JSON.
    """
    fields = {name: field for name, field in model.model_fields.items() if only is None or name in only}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_given_options(**values: Any) -> Any:
            for name, field in fields.items():
                if (given := values.pop(name)) not in (None, []):
                    values[name] = _read(name, given, _bare(field.annotation))
            return command(**values)

        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
        required_first = sorted(fields, key=lambda name: not fields[name].is_required())
        parameters += [_option(name, fields[name]) for name in required_first]
        with_given_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_given_options.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_given_options

    return decorate


def _bare(annotation: Any) -> Any:
    """Without `Annotated` and `| None`. Of a union, its list if it has one."""
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        members = [_bare(member) for member in get_args(annotation) if member is not NoneType]
        return members[0] if len(members) == 1 else next(filter(_is_list, members), str)
    return annotation


def _is_list(annotation: Any) -> bool:
    return get_origin(annotation) in (list, tuple)


def _is_json(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    return isinstance(origin, type) and issubclass(origin, dict | BaseModel)


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    annotation = _bare(field.annotation)
    flag = "--" + name.replace("_", "-")
    taken: Any = annotation if annotation in (bool, int, float) else list[str] if _is_list(annotation) else str
    metavar = "JSON" if _is_json(annotation) else None
    if get_origin(annotation) is Literal:
        metavar = "|".join(map(str, get_args(annotation)))
    has_default = not (field.is_required() or field.default_factory or field.default in (None, []) or metavar == "JSON")
    default = "on" if field.default is True else field.default
    ending = (
        "[required]" if field.is_required() else f"[default: {default}]" if has_default and default is not False else ""
    )
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if annotation is bool and field.default is not False else flag,
        help=f"{field.description or ''} {ending}".strip(),
        metavar=metavar,
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[taken | None, option]
    )


def _read(name: str, given: Any, annotation: Any) -> Any:
    if _is_list(annotation) and _bare(get_args(annotation)[0]) in (int, float):
        return [number for text in given for number in text.strip("[]").split(",")]
    if not _is_json(annotation):
        return given
    try:
        return json.loads(given)
    except ValueError as error:
        raise InvalidInput(f"--{name.replace('_', '-')} takes JSON: {error}") from None
