"""`lasttoken export-endpoint`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import InvalidInput
from ..core.settings import Settings, holds_model
from ..core.strict import parse
from .options import options_from


def register(app: typer.Typer) -> None:
    @app.command("export-endpoint")
    @options_from(Settings, only=["data_dir", "adapter"])
    def export(
        folder: Annotated[Path, typer.Argument(metavar="DIR", help="The model's repository, or a new folder.")],
        verifier: Annotated[
            list[str] | None, typer.Option(help="A trained verifier to carry along. Repeatable.")
        ] = None,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that differ.")] = False,
        **values: Any,
    ) -> None:
        """Write handler.py, requirements.txt and the package, for a Hugging Face Inference Endpoint."""
        from ..deploy.export import export_endpoint
        from ..verifier.versions import Verifiers

        settings = parse(Settings, values)
        trained = Verifiers(settings.data_dir / "verifiers")
        for name in verifier or []:
            trained.get(name)  # refuses an unknown or damaged one
        try:
            export_endpoint(
                folder, {name: trained.folder / name for name in verifier or []}, overwrite, settings.adapter
            )
        except OSError as error:
            raise InvalidInput(f"Cannot export to {folder}: {error}") from None
        typer.echo(f"Exported to {folder}" + (f", with the adapter {settings.adapter}" if settings.adapter else ""))
        if not holds_model(folder):
            typer.echo("It holds no config.json: upload these files to the repository with the model's weights.")
