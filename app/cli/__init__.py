"""The commands. Each one's module is imported only when it is called, or when all are listed."""

import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import typer
from typer.core import TyperGroup

from ..core.errors import LasttokenError
from ..core.system import prepare_threads

_MODULES = {
    "serve": "serve",
    "collect": "kinds",
    "grade": "grade",
    "relabel": "kinds",
    "train-verifier": "kinds",
    "evaluate-verifier": "kinds",
    "review": "review",
    "promote": "promote",
    "feedback": "feedback",
    "answer": "answer",
    "eval": "evaluate",
    "tokenize": "kinds",
    "embed-books": "kinds",
    "train-inverter": "kinds",
    "invert": "invert",
    "jobs": "jobs",
    "export-endpoint": "export",
}
_PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _MODULES:
            return None
        module, own = import_module(f".{_MODULES[cmd_name]}", __name__), typer.Typer(**_PLAIN)
        module.register(own, *([cmd_name] if _MODULES[cmd_name] == "kinds" else []))
        command = typer.main.get_group(own).commands[cmd_name]
        command.short_help = (command.help or "").partition("\n\n")[0]  # or the list of commands cuts it short
        return command


app = typer.Typer(cls=_Commands, no_args_is_help=True, **_PLAIN)


@app.callback()
def _commands() -> None:
    """Serve a language model's answers with the exact last-token hidden state behind them."""


def main() -> None:
    prepare_threads()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
    try:
        app(prog_name="lasttoken")
    except LasttokenError as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(1) from None
