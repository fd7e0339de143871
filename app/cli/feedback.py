"""`lasttoken feedback`."""

from typing import Annotated, Any

import typer

from ..client import Client
from ..core.settings import Settings
from ..core.strict import parse
from .options import ServerUrl, options_from


def register(app: typer.Typer) -> None:
    app.command()(feedback)


@options_from(Settings, only=["api_key"])
def feedback(
    answer_id: Annotated[str, typer.Argument(help="As it came with the answer.")],
    label: Annotated[int, typer.Argument(min=0, max=1, help="1 if the answer was right, and 0 if it was wrong.")],
    url: ServerUrl = None,
    **values: Any,
) -> None:
    """Tell a recording server whether one of its answers was right. It trains the verifier's next version."""
    settings = parse(Settings, values)
    key = settings.api_key.get_secret_value() if settings.api_key else None
    with Client(url or f"http://127.0.0.1:{settings.port}", key, retries=0) as client:
        client.feedback(answer_id, label)
