"""The admin key: the operator's own, or one that the server makes and keeps."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from ..core.errors import InvalidInput
from ..core.settings import Settings
from ..pipelines.ownership.owners import KEY_FILE


def read_admin_key(settings: Settings) -> str:
    if settings.admin_key and settings.admin_key.get_secret_value():
        return settings.admin_key.get_secret_value()
    path = settings.data_dir / KEY_FILE
    if path.is_file() and (key := path.read_text().strip()):
        return key
    raise InvalidInput(f"No admin key: LASTTOKEN_ADMIN_KEY is unset, and {path} holds none")


def ensure_admin_key(settings: Settings) -> str:
    path = settings.data_dir / KEY_FILE
    if not settings.admin_key and not path.exists():
        _make_key(path)
    key = read_admin_key(settings)
    if settings.api_key and settings.api_key.get_secret_value() == key:
        raise InvalidInput("The admin key must differ from the inference key, which would otherwise open /admin")
    return key


def _make_key(path: Path) -> None:
    """A temporary file is its owner's alone from the start; of two servers that race, the first to link wins."""
    with NamedTemporaryFile("w", dir=path.parent, prefix=".") as file, suppress(FileExistsError):
        print(secrets.token_urlsafe(32), file=file, flush=True)
        os.fsync(file.fileno())
        path.hardlink_to(file.name)
