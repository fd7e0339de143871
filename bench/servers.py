"""Servers under test, started on loopback and stopped afterwards."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx

_START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    startup_seconds: float  # from launch until /health answers 200
    http: httpx.Client  # has the base URL and no timeout
    admin_key: str = ""

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        response = self.http.post(route, json=body)
        if response.is_error:
            raise RuntimeError(f"{route} answered {response.status_code}: {response.text[:500]}")
        return response.json()

    def clear_prefix_cache(self) -> None:
        self.http.delete("/admin/cache", headers={"Authorization": f"Bearer {self.admin_key}"}).raise_for_status()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_healthy(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health", timeout=5).status_code == 200
    return False


@contextmanager
def run_server(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs a command that takes `--host` and `--port` and has a `/health` route."""
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log, httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
        started = time.perf_counter()
        address = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*command, *address], stdout=log, stderr=log, env=env)
        try:
            while not _is_healthy(http):
                if process.poll() is not None or time.perf_counter() - started > _START_SECONDS:
                    output = Path(log.name).read_text(errors="replace")
                    raise RuntimeError(f"The server did not start: {output[-1000:]}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.perf_counter() - started, http)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


@contextmanager
def lasttoken_server(*flags: str, **variables: str) -> Iterator[Server]:
    """`lasttoken serve` at its defaults but for `flags` and environment `variables`, with data of its own."""
    admin_key = secrets.token_hex()
    env = {name: value for name, value in os.environ.items() if not name.startswith("LASTTOKEN_")}
    with tempfile.TemporaryDirectory() as data_dir:
        env |= {"LASTTOKEN_ADMIN_KEY": admin_key, "LASTTOKEN_DATA_DIR": data_dir} | variables
        with run_server([sys.executable, "-m", "lasttoken", "serve", *flags], env) as server:
            yield replace(server, admin_key=admin_key)
