"""Writes what a model repository needs, beside its weights, to run as a Hugging Face Inference Endpoint."""

import json
import re
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from ..core.errors import Conflict, InvalidInput, one_line
from ..core.files import atomic_write
from ..review.certificates import FILE as CERTIFICATES
from ..verifier.verifier import WEIGHTS

_PACKAGE = Path(__file__).parents[1]
_COPY = Path("lasttoken")
_ADAPTER = Path("lasttoken-adapter")
# Its config and weights, and the tokenizer that it may bring; not a trainer's state.
_ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_SHOWN_FILES = 5

_HANDLER = '''\
"""The entry point of a Hugging Face Inference Endpoint. Written by `lasttoken export-endpoint`."""

import sys
from pathlib import Path

# Not every host puts this folder on the path. Links stay unresolved: in a Hub cache they lead out of the folder.
HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE))

from lasttoken.deploy.hosted import HostedHandler


class EndpointHandler(HostedHandler):
    FOLDER = HERE
    # Installed at each start into an environment of the handler's own. Add what your model's code imports.
    REQUIREMENTS = (
{requirements}    )
{settings}'''
_FOR_THE_HOST = """\
# The host installs this file over its own packages, and may then fail to import them.
# So it stays empty: the model's requirements are in handler.py.
"""

# For the server, the commands and the reports.
_NOT_FOR_THE_HANDLER = {"fastapi", "matplotlib", "openpyxl", "prometheus-client", "pyarrow", "rich", "typer", "uvicorn"}
# The platform installs afresh at each start, and these two decide the numbers.
_PINNED = {"torch", "transformers"}


def export_endpoint(
    folder: Path, verifiers: Mapping[str, Path], overwrite: bool = False, adapter: str | None = None
) -> None:
    """`verifiers` maps names to folders. A refusal comes before the first write."""
    if adapter and (folder / "adapter_config.json").is_file():
        raise InvalidInput(f"{folder} is an adapter itself, and the handler merges that one", "adapter")
    # Without its certificates, a verifier would serve a level that an audit has withdrawn.
    of_verifiers = {
        Path("verifiers", name, file): source / file
        for name, source in verifiers.items()
        for file in (WEIGHTS, CERTIFICATES)
    }
    files = {
        **{_COPY / name: (_PACKAGE / name).read_bytes() for name in _package_files(_PACKAGE)},
        **(_adapter_files(adapter) if adapter else {}),
        **{name: source.read_bytes() for name, source in of_verifiers.items() if source.exists()},
        Path("requirements.txt"): _FOR_THE_HOST.encode(),
        Path("handler.py"): _handler(bool(adapter)).encode(),
    }
    _check_room(folder, list(files))
    present = (ours / name for ours in (_COPY, _ADAPTER) for name in _package_files(folder / ours))
    stale = [name for name in (*present, *of_verifiers) if name not in files and (folder / name).is_file()]
    changed = [name for name, content in files.items() if not _holds(folder / name, content)]
    replaced = sorted([*stale, *(name for name in changed if (folder / name).exists())], key=lambda p: len(p.parts))
    if replaced and not overwrite:
        more = f" and {len(replaced) - _SHOWN_FILES} more" if len(replaced) > _SHOWN_FILES else ""
        names = ", ".join(map(str, replaced[:_SHOWN_FILES]))
        raise Conflict(f"{folder} already holds another {names}{more}. Nothing was written; --overwrite replaces them")
    for name in stale:
        (folder / name).unlink()
    for name in changed:
        with atomic_write(folder / name, private=False) as file:
            file.write(files[name])


def _package_files(root: Path) -> list[Path]:
    names = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    return [name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.parts)]


def _adapter_files(name: str) -> dict[Path, bytes]:
    from ..model.adapter import Adapter, find

    try:
        Adapter(name)  # refuses what the handler would
        paths = [path for file in _ADAPTER_FILES if (path := find(name, file, None))]
    except (OSError, ValueError) as error:
        raise InvalidInput(one_line(error), "adapter") from None
    source = paths[0].parent
    paths += source.glob("additional_chat_templates/*.jinja")
    return {_ADAPTER / path.relative_to(source): path.read_bytes() for path in paths}


def _handler(with_adapter: bool) -> str:
    lines = "".join(f"        {json.dumps(line)},\n" for line in _requirements())
    settings = f'    SETTINGS = {{"adapter": str(HERE / "{_ADAPTER}")}}\n' if with_adapter else ""
    return _HANDLER.format(requirements=lines, settings=settings)


def _requirements() -> Iterator[str]:
    for requirement in metadata.requires("lasttoken") or []:
        name = re.split(r"[^\w.-]", requirement)[0]
        if name not in _NOT_FOR_THE_HANDLER and "extra ==" not in requirement:
            yield f"{name}=={metadata.version(name).partition('+')[0]}" if name in _PINNED else requirement


def _check_room(folder: Path, names: list[Path]) -> None:
    """What even `overwrite` does not replace."""
    for name in names:
        if (folder / name).is_dir():
            raise Conflict(f"{folder / name} is a folder, and the export needs that name for a file")
    for parent in {parent for name in names for parent in (folder / name).parents}:
        if parent.exists() and not parent.is_dir():
            raise InvalidInput(f"{parent} is a file, and the export needs that name for a folder")
    if (folder / _ADAPTER).is_symlink():
        raise Conflict(f"{folder / _ADAPTER} is a link, and the export needs that name for a folder of its own")
    copy = folder / _COPY
    is_an_export = all((copy / name).is_file() for name in ("__init__.py", "py.typed"))
    if copy.is_symlink() or (not is_an_export and set(_package_files(copy)) - set(_package_files(_PACKAGE))):
        raise Conflict(f"{copy} is not an exported copy of the package: move it away")
    if _PACKAGE.resolve() in (folder.resolve(), *folder.resolve().parents):
        raise InvalidInput(f"{folder} lies inside the package that would be copied")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
