"""A report as JSON, and as an HTML page that needs no other file."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2

from ..metrics import plain

REPORT, PAGE = "report.json", "report.html"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def report_files(template: str, report: Any, about: Mapping[str, Any], **shown: Any) -> dict[str, bytes]:
    """`about` joins both files, and `shown` only the page."""
    page = _TEMPLATES.get_template(f"{template}.html").render({**vars(report), **about, **shown})
    return {REPORT: json.dumps(plain(report) | dict(about), indent=1, allow_nan=False).encode(), PAGE: page.encode()}
