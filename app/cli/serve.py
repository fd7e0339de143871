"""`lasttoken serve`."""

from contextlib import ExitStack
from typing import Any

import typer
from pydantic import ValidationError
from pydantic_settings import SettingsError

from ..core.errors import InvalidInput
from ..core.settings import Settings
from ..core.strict import describe
from ..core.system import prepare_threads, rare_collections
from .options import options_from

_SECRETS = {"api_key", "admin_key", "vllm_api_key"}  # a flag would show them to every user of the machine


def register(app: typer.Typer) -> None:
    app.command()(serve)


@options_from(Settings, only=Settings.model_fields.keys() - _SECRETS)
def serve(**given: Any) -> None:
    """Serve a model over HTTP.

    Every option is also a LASTTOKEN_* variable. The keys are variables only: LASTTOKEN_API_KEY, LASTTOKEN_ADMIN_KEY
    and LASTTOKEN_VLLM_API_KEY.
    """
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise InvalidInput(describe(error.errors())) from None
    except SettingsError as error:
        raise InvalidInput(f"{error}; a list is written as JSON") from None
    prepare_threads(settings.threads)
    if settings.replicas or settings.ray_address:
        from ..deploy import cluster

        cluster.run(settings)
    else:
        with ExitStack() as starting:
            starting.enter_context(rare_collections())
            from ..server import gateway, lifecycle

            lifecycle.run(gateway.Gateway(settings), on_loaded=starting.close)
