"""A real `lasttoken serve` on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

ADMIN_KEY = "admin-key-for-tests"


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    folder: Path

    def log(self):
        return (self.folder / "server.log").read_text()

    def wait_until_healthy(self, seconds=300):
        deadline = time.monotonic() + seconds
        with httpx.Client(timeout=30) as http:  # one, since making a client costs more than the call
            while self.process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(f"{self.url}/health").status_code == 200:
                        return
                time.sleep(0.2)
        raise RuntimeError(f"The server did not become healthy:\n{self.log()}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(*flags, env=None, wait=True, launcher=()):
    """The data directory is `server.folder / "data"` unless a flag or `env` names another."""
    port = free_port()
    with tempfile.TemporaryDirectory() as name, (Path(name) / "server.log").open("w") as log:
        defaults = {"LASTTOKEN_ADMIN_KEY": ADMIN_KEY, "LASTTOKEN_DATA_DIR": str(Path(name) / "data")}
        process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "lasttoken", "serve", "--port", str(port), *map(str, flags)],
            env={**os.environ, **defaults, **(env or {})},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        server = Server(f"http://127.0.0.1:{port}", process, Path(name))
        try:
            if wait:
                server.wait_until_healthy()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
