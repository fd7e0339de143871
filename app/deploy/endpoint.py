"""The class that Hugging Face Inference Endpoints loads, and the way to use lasttoken with no server."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ..core.settings import Settings
from ..service import Service


class EndpointHandler:
    """`EndpointHandler(path)(body)` answers as `POST /predict` does. Calls from several threads share batches."""

    def __init__(self, path: str | PathLike[str] = "", **settings: Any) -> None:
        """`path` is a model folder or Hub id. Other settings come from keywords, then from `LASTTOKEN_*`."""
        if path := fspath(path):
            settings["model"] = path
            if (Path(path) / "verifiers").is_dir():
                settings.setdefault("data_dir", path)
        self._service = Service(Settings(**settings))

    def __call__(self, body: dict[str, Any]) -> dict[str, Any]:
        return self._service.predict(body)

    def close(self) -> None:
        self._service.close()
