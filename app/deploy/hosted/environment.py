"""A virtual environment beside the host's, whose packages stay as they are."""

import site
import subprocess
import sys
import sysconfig
import venv
from collections import deque
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ...core.errors import LoadFailed

_QUOTED_LINES = 8
_PIP_OPTIONS = ("--no-cache-dir", "--no-compile", "--no-input", "--disable-pip-version-check", "--progress-bar=off")


def create_environment(folder: Path, requirements: Sequence[str], package_parent: Path) -> Path:
    """Returns its interpreter, which imports `lasttoken` from `package_parent`."""
    # One host has pip and no ensurepip, the other the reverse.
    has_pip, python = find_spec("pip") is not None, folder / "bin" / "python"
    try:
        venv.create(folder, symlinks=True, with_pip=not has_pip)
    except (OSError, subprocess.CalledProcessError, SystemExit) as error:
        raise LoadFailed(f"Cannot make an environment with pip in {folder}: {error}") from None
    paths = [str(package_parent), *(site.getsitepackages() if _host_has_our_torch(requirements) else [])]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "lasttoken.pth").write_text(f"import sys; sys.path += {paths!a}\n")
    pip = [sys.executable, "-m", "pip", "--python", str(python)] if has_pip else [str(python), "-I", "-m", "pip"]
    _install([*pip, "install", *_PIP_OPTIONS, *requirements])
    return python


def _host_has_our_torch(requirements: Sequence[str]) -> bool:
    """Only then are its packages shared: one built for another torch, such as torchvision, breaks transformers."""
    try:
        return f"torch=={metadata.version('torch').partition('+')[0]}" in requirements
    except metadata.PackageNotFoundError:
        return False


def _install(command: list[str]) -> None:
    """pip's lines go to the host's log as they come, and the last of them into the error."""
    last: deque[str] = deque(maxlen=_QUOTED_LINES)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        for line in pip.stdout or ():
            if not line.startswith("Requirement already satisfied"):
                print(line, end="", file=sys.stderr, flush=True)
                last.append(line)
    if pip.returncode:
        raise LoadFailed(f"Cannot install the REQUIREMENTS of handler.py; pip ended with:\n{''.join(last).strip()}")
