"""`lasttoken promote`."""

from typing import Annotated, Any

import typer

from ..core.files import explaining_disk_errors
from ..core.settings import Settings
from ..core.strict import parse
from .options import options_from


def register(app: typer.Typer) -> None:
    app.command()(promote)


@options_from(Settings, only=["data_dir"])
def promote(
    verifier: Annotated[str, typer.Argument(help="Its name.")],
    version: Annotated[int, typer.Argument(help="The version to serve, newer or older.")],
    **values: Any,
) -> None:
    """Serve another version of a verifier. A running server switches at its next request."""
    from ..jobs.library.changes import promote_version

    with explaining_disk_errors():
        promotion = promote_version(parse(Settings, values).data_dir, verifier, version)
    typer.echo(f"Version {version} of {verifier} is live.")
    for level in promotion.withdrawn:
        typer.echo(f"It lacks {level:g}, which is in use. That abstains until a review certifies it, or you go back.")
