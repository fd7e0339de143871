"""Every name that a release documented is still there, or the changelog says what took its place."""

import inspect
import re
from functools import cache, reduce
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

import lasttoken
from lasttoken.cli import app
from tests.server.serving import served

ROOT = Path(__file__).parents[1]
RELEASES = sorted(ROOT.parent.glob("shared/released/*/interface.txt"))


@cache
def options_of(name):
    command = typer.main.get_command(app).get_command(None, name)
    return {flag for each in (command.params if command else []) for flag in (*each.opts, *each.secondary_opts)}


def has_attribute(owner, name):
    """Also one that only an instance has."""
    declared = [vars(each).get("__annotations__", {}) for each in owner.__mro__]
    sources = [inspect.getsource(each) for each in owner.__mro__ if each.__module__.startswith("lasttoken")]
    return (
        hasattr(owner, name)
        or any(name in each for each in declared)
        or any(f"self.{name}" in each for each in sources)
    )


def is_in_python(name):
    top, attribute, parameter = re.fullmatch(r"(\w+)(?:\.(\w+))?(?:\((\w+)\))?", name).groups()
    if top not in lasttoken.__all__ or (attribute and not has_attribute(getattr(lasttoken, top), attribute)):
        return False
    if not parameter:
        return getattr(lasttoken, top) is not None
    thing = reduce(getattr, filter(None, (top, attribute)), lasttoken)
    is_model = isinstance(thing, type) and issubclass(thing, BaseModel)
    return parameter in (thing.model_fields if is_model else inspect.signature(thing).parameters)


@pytest.mark.skipif(
    not RELEASES, reason="The releases' lists of names, in ../shared/released, are not in a plain clone"
)
def test_each_documented_name_is_there_or_in_the_changelog(tmp_path):
    with served(lasttoken.Settings(data_dir=tmp_path)) as http:
        paths = http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    is_there = {
        "command": lambda name: name.split()[1] in options_of(name.split()[0]),
        "python": is_in_python,
        "route": routes.__contains__,
    }
    lines = {tuple(line.split(" ", 1)) for release in RELEASES for line in release.read_text().splitlines()}
    gone = sorted(name for kind, name in lines if not is_there[kind](name))
    quoted = " ".join(re.findall(r"`([^`]+)`", (ROOT / "CHANGELOG.md").read_text()))
    words = {name: re.split(r"[ .()]", name.rstrip(")"))[-1] for name in gone}
    assert len(lines) > 500
    unmentioned = [
        name for name, word in words.items() if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", quoted)
    ]
    assert not unmentioned, ", ".join(unmentioned)
