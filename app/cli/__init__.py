"""The commands. Nothing heavy is imported until one runs."""

import typer

from ..core.errors import LasttokenError
from ..core.system import prepare_threads
from . import answer, evaluate, export, invert, jobs, serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _commands() -> None:
    """Serve a language model's answers with the exact last-token hidden state behind them."""


for _module in (serve, jobs, answer, invert, evaluate, export):
    _module.register(app)


def main() -> None:
    prepare_threads()
    try:
        app(prog_name="lasttoken")
    except LasttokenError as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(1) from None
