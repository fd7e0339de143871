"""A verifier's report as one HTML page, with its plots inside."""

import base64
from typing import Any

from .pages import render_page
from .plots import plots


def render(report: dict[str, Any]) -> str:
    images = {title: base64.b64encode(svg).decode() for title, svg in plots(report).items()}
    return render_page("verifier", report | {"images": images})
