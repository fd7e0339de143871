"""Writes what a model repository needs, beside its weights, to run as a Hugging Face Inference Endpoint."""

import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from .errors import Conflict, InvalidInput
from .storage.files import atomic_write
from .verifiers.verifier import WEIGHTS

_PACKAGE = Path(__file__).parent
_COPY = Path("lasttoken")
_SHOWN_FILES = 5

_HANDLER = '''\
"""The entry point of a Hugging Face Inference Endpoint. Written by `lasttoken export-endpoint`."""

import sys
from pathlib import Path

# Not every host puts this folder on the path. Links stay unresolved: in a Hub cache they lead out of the folder.
sys.path.insert(0, str(Path(__file__).absolute().parent))

from lasttoken import EndpointHandler

__all__ = ["EndpointHandler"]
'''

# For the server, the commands and the reports. Leaving them out also leaves the host's own web stack alone.
_NOT_FOR_THE_HANDLER = {
    "fastapi",
    "httpx",
    "matplotlib",
    "prometheus-client",
    "pyarrow",
    "rich",
    "scikit-learn",
    "scipy",
    "threadpoolctl",
    "typer",
    "uvicorn",
}
# The platform installs afresh at each start, and these two decide the numbers.
_PINNED = {"torch", "transformers"}


def export_endpoint(folder: Path, verifiers: Mapping[str, Path], overwrite: bool = False) -> None:
    """`verifiers` maps names to folders. A refusal comes before the first write."""
    package = _package_files(_PACKAGE)
    files = {
        **{_COPY / name: (_PACKAGE / name).read_bytes() for name in package},
        **{Path("verifiers", name, WEIGHTS): (source / WEIGHTS).read_bytes() for name, source in verifiers.items()},
        Path("requirements.txt"): _requirements().encode(),
        Path("handler.py"): _HANDLER.encode(),
    }
    _check_room(folder, list(files))
    stale = [_COPY / name for name in _package_files(folder / _COPY) if name not in package]
    changed = [name for name, content in files.items() if not _holds(folder / name, content)]
    replaced = sorted([*stale, *(name for name in changed if (folder / name).exists())], key=lambda p: len(p.parts))
    if replaced and not overwrite:
        more = f" and {len(replaced) - _SHOWN_FILES} more" if len(replaced) > _SHOWN_FILES else ""
        names = ", ".join(map(str, replaced[:_SHOWN_FILES]))
        raise Conflict(f"{folder} already holds another {names}{more}. Nothing was written; --overwrite replaces them")
    for name in stale:
        (folder / name).unlink()
    for name in changed:
        with atomic_write(folder / name) as file:
            file.write(files[name])


def _package_files(root: Path) -> list[Path]:
    names = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    return [name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.parts)]


def _requirements() -> str:
    lines = []
    for requirement in metadata.requires("lasttoken") or []:
        name = re.split(r"[^\w.-]", requirement)[0]
        if name in _PINNED:
            lines.append(f"{name}=={metadata.version(name).partition('+')[0]}")
        elif name not in _NOT_FOR_THE_HANDLER and "extra ==" not in requirement:
            lines.append(requirement)
    return "".join(f"{line}\n" for line in lines)


def _check_room(folder: Path, names: list[Path]) -> None:
    """What even `overwrite` does not replace."""
    for name in names:
        if (folder / name).is_dir():
            raise Conflict(f"{folder / name} is a folder, and the export needs that name for a file")
    for parent in {parent for name in names for parent in (folder / name).parents}:
        if parent.exists() and not parent.is_dir():
            raise InvalidInput(f"{parent} is a file, and the export needs that name for a folder")
    copy = folder / _COPY
    is_an_export = all((copy / name).is_file() for name in ("__init__.py", "endpoint.py"))
    if copy.is_symlink() or (not is_an_export and set(_package_files(copy)) - set(_package_files(_PACKAGE))):
        raise Conflict(f"{copy} is not an exported copy of the package: move it away")
    if _PACKAGE.resolve() in (folder.resolve(), *folder.resolve().parents):
        raise InvalidInput(f"{folder} lies inside the package that would be copied")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
