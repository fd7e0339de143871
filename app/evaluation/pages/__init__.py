"""Reports as HTML pages that need no other file."""

from collections.abc import Mapping
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render_page(template: str, values: Mapping[str, Any]) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)
