"""`lasttoken invert`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import TooLarge

MAX_BYTES = 2**30


def register(app: typer.Typer) -> None:
    app.command()(invert)


def invert(
    inverter: Annotated[Path, typer.Argument(help="The output folder of train-inverter.")],
    vectors: Annotated[
        typer.FileBinaryRead, typer.Argument(help="A /predict reply, JSON vectors or a .npy array; - is stdin.")
    ] = "-",  # type: ignore[assignment]
) -> None:
    """Guess the last tokens of the text behind each state. Prints one JSON string a line."""
    from ..inverter.inverter import Inverter
    from ..inverter.vectors import read_vectors

    trained = Inverter.load(inverter)
    if len(content := vectors.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise TooLarge(f"The vectors take more than {MAX_BYTES} bytes: split them")
    states = read_vectors(content, trained.origin, _warn)
    if unusual := int(trained.is_unusual(states).sum()):
        _warn(
            f"{unusual} of {len(states)} vectors are unlike those this inverter was trained on. "
            "A vector of another model or layer, or a normalised one, gives meaningless text."
        )
    for text in trained.invert(states):
        typer.echo(json.dumps(text, ensure_ascii=False))


def _warn(message: str) -> None:
    typer.echo(f"Warning: {message}", err=True)
