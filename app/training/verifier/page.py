"""The report as one HTML page that needs no other file."""

import base64
from importlib.resources import files
from typing import Any

import jinja2

from .plots import plots


def render(report: dict[str, Any]) -> str:
    images = {title: base64.b64encode(svg).decode() for title, svg in plots(report).items()}
    return _template("page.html").render(**report, images=images)


def render_probe(report: dict[str, Any]) -> str:
    return _template("probe_page.html").render(**report)


def _template(name: str) -> jinja2.Template:
    source = files(__package__).joinpath(name).read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
