"""A list or an object that was saved into one cell, as JSON, Python or numpy prints it."""

import ast
import json
import re
import warnings
from typing import Any

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""", re.DOTALL)
_BRACKETS = {"[]", "{}"}
_NAMES = {"nan": None, "null": None, "true": True, "false": False}


def nested(value: Any) -> Any:
    """The list or object that a text spells. Any other value comes back as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in _BRACKETS and not text.startswith(("('", '("', "array([")):
        return value
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of backslashes that escape nothing
            found = _value(ast.parse(_with_commas(text), mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return found if isinstance(found, list | dict) else value


def _with_commas(text: str) -> str:
    """numpy prints none, and Python would join `'a' 'b'` into one string."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if tokens and tokens[-1] not in "[{(,:=" and token not in "]})(,:=":
            tokens.append(",")
        tokens.append(token)
    return "".join(tokens)


def _value(node: ast.AST | None) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [inner]):
            return _value(inner)
        case ast.Name(name) if name in _NAMES:
            return _NAMES[name]
        case ast.Constant(str() | int() | float() | None) | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")
