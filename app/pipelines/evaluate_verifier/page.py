"""The report as one HTML page that needs no other file."""

from importlib.resources import files
from typing import Any

import jinja2


def render(report: dict[str, Any]) -> str:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source).render(report)
