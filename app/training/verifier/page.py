"""The report as one HTML page that needs no other file."""

import base64
from importlib.resources import files
from typing import Any

import jinja2

from .plots import plots


def render(report: dict[str, Any]) -> str:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    images = {title: base64.b64encode(svg).decode() for title, svg in plots(report).items()}
    return template.render(**report, images=images)
