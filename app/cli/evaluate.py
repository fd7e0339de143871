"""`lasttoken eval`."""

from importlib.util import find_spec
from typing import Annotated, Any

import typer

from ..api.schemas import parse
from ..core.errors import InvalidInput
from ..core.settings import Settings
from ..core.system import require_posix
from ..harnesses.settings import EvalSettings
from ..pipelines.kinds import LOADING_SETTINGS
from .options import options_from

_OPERATOR_SETTINGS = (*LOADING_SETTINGS, "api_key", "trust_remote_code")


def register(app: typer.Typer) -> None:
    @app.command("eval")
    @options_from(Settings, only=_OPERATOR_SETTINGS)
    @options_from(EvalSettings)
    def run(
        url: Annotated[str | None, typer.Option(help="A running server. Without it, the model is loaded here.")] = None,
        **values: Any,
    ) -> None:
        """Run lm-eval tasks, and keep each sample's state, answer, score and cap flag."""
        operator = {name: values.pop(name) for name in _OPERATOR_SETTINGS if name in values}
        if url and (unused := sorted(set(operator) - {"api_key"})):
            raise InvalidInput(f"--{unused[0].replace('_', '-')} has no effect with --url: the server's model is used")
        settings = parse(EvalSettings, values)
        require_posix("lasttoken eval")
        if not find_spec("lm_eval"):
            raise InvalidInput('lasttoken eval needs lm-eval: in the project\'s folder, run pip install ".[eval]"')
        from ..harnesses.evaluation import evaluate
        from ..harnesses.report import as_table

        typer.echo(as_table(evaluate(settings, parse(Settings, operator), url)))
        typer.echo(f"Saved in {settings.output}")
