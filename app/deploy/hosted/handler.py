"""The host's side: passes each call to a worker process that has the model."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Client, Connection, Pipe
from pathlib import Path
from typing import Any, ClassVar

from ...core import errors
from ...core.system import describe_ending
from .environment import create_environment

SOCKET = "socket"
_EXIT_SECONDS = 30


class HostedHandler:
    """Is called as `lasttoken.EndpointHandler` is. An exported `handler.py` sets the class attributes."""

    FOLDER: ClassVar[Path]
    REQUIREMENTS: ClassVar[Sequence[str]]
    SETTINGS: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, path: str | os.PathLike[str] = "", **settings: Any) -> None:
        if sys.version_info < (3, 11):  # noqa: UP036 (the host chooses the interpreter)
            raise errors.LoadFailed(f"lasttoken needs Python 3.11 or newer, and this host runs {sys.version}")
        self._worker = worker = _Worker((os.fspath(path), {**self.SETTINGS, **settings}))
        self._close = weakref.finalize(self, worker.close)
        try:
            worker.install(self.REQUIREMENTS, self.FOLDER)
            worker.ensure_running()
        except BaseException:
            self.close()
            raise

    def __call__(self, body: dict[str, Any]) -> dict[str, Any]:
        if not self._close.alive:
            raise errors.Unavailable("The handler is closed")
        return self._worker.call(body)

    def close(self) -> None:
        self._close()


class _Worker:
    def __init__(self, arguments: tuple[str, dict[str, Any]]) -> None:
        self._arguments = arguments
        self._folder = Path(tempfile.mkdtemp(prefix="lasttoken-"))  # its owner's alone, and so is the socket in it
        self._starting = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def install(self, requirements: Sequence[str], package_parent: Path) -> None:
        self._python = create_environment(self._folder, requirements, package_parent)

    def ensure_running(self) -> subprocess.Popen[bytes]:
        """A host's health route cannot tell that the worker died, so the next call starts another."""
        with self._starting:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process
            return self._process

    def call(self, body: Any) -> Any:
        process = self.ensure_running()
        try:
            with Client(str(self._folder / SOCKET)) as connection:
                connection.send(body)
                return _receive(connection)
        except errors.Unavailable:
            process.kill()  # its engine has stopped for good
            process.wait()
            raise
        except (EOFError, OSError):
            ending = describe_ending(_wait_for(process))
            raise errors.Unavailable(f"The model's process {ending}. The next request starts it again") from None

    def close(self) -> None:
        if self._process:
            self._lifeline.close()
            _wait_for(self._process)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        self._lifeline, theirs = Pipe()
        # -I keeps the host's PYTHONPATH and working directory off the import path.
        command = [
            str(self._python),
            "-I",
            "-m",
            f"{__package__}.worker",
            str(theirs.fileno()),
            str(self._folder),
        ]
        variables = {"NUMBA_CACHE_DIR": str(self._folder / "numba"), **os.environ}  # the repository may be read-only
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=variables
            )
        try:
            self._lifeline.send(self._arguments)
            _receive(self._lifeline)
        except (EOFError, OSError):
            ending = describe_ending(_wait_for(self._process))
            raise errors.LoadFailed(f"While it loaded the model, the process {ending}") from None
        except errors.LasttokenError:
            _wait_for(self._process)
            raise


def _receive(connection: Connection) -> Any:
    error_name, value = connection.recv()
    if error_name:
        raise getattr(errors, error_name)(*value)
    return value


def _wait_for(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()
