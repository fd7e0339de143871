"""Joins a Ray cluster, or starts one that stays on this machine. Nothing imports Ray before this has run."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import psutil

from .errors import InvalidInput, Unavailable, one_line

TOKEN_CPU = 0.01
"""What a replica or a task reserves. They share the cores as a server and its job do, but avoid nodes with none."""

_CONNECT_SECONDS = 10
_EXIT_SECONDS = 10
# Ray reads these when it is imported.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call would start a cluster with Ray's own defaults
}
# On Linux too, this is what keeps Ray from trading 127.0.0.1 for the address that has a route to 8.8.8.8.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL_CONFIG = {"worker_niceness": 0, "enable_metrics_collection": False, "task_events_report_interval_ms": 0}


def is_loopback(host: str) -> bool:
    return host.startswith("127.") or host.strip("[]") in ("localhost", "::1")


@contextmanager
def ray_cluster(address: str | None) -> Iterator[str]:
    """Yields the cluster's address. With none given, the cluster is ours, and ends with the block."""
    if find_spec("ray") is None:
        raise InvalidInput("replicas and ray_address need Ray: install lasttoken with its ray extra")
    os.environ.update(_QUIET)
    if address is None or is_loopback(address.rpartition(":")[0]):
        os.environ.update(_ON_LOOPBACK)
    if address is None and "RAY_AUTH_MODE" not in os.environ:
        # Otherwise every user of the machine could run code as us.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    if ray.is_initialized():  # by the program that calls us
        yield ray.get_runtime_context().gcs_address
        return
    try:
        if address:
            _join(address)
        else:
            _start()
        yield ray.get_runtime_context().gcs_address
    finally:
        ours = [] if address else psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in ours:  # workers would notice only some seconds later
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours, _EXIT_SECONDS)


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        _init(address)
    except Exception as error:
        raise Unavailable(f"Cannot join the Ray cluster at {address}: {one_line(error)}") from None


def _start() -> None:
    from ray._private.node import Node

    # With the dashboard and usage statistics off, this process would still ask three clouds' metadata addresses
    # where it runs, and do nothing else. A TPU would be looked up there too. Ray has no option to leave it out,
    # so pyproject.toml bounds Ray's version, and a test looks for the process.
    start_api_server, Node.start_api_server = Node.start_api_server, lambda *_, **__: None
    try:
        _init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},
            _node_ip_address="127.0.0.1",
            _system_config=dict(_LOCAL_CONFIG),
        )
    finally:
        Node.start_api_server = start_api_server


def _init(address: str, **options: Any) -> None:
    import ray

    # Ray puts the working directory, which may be where uploads land, on its workers' import path.
    with chdir("/"):
        ray.init(address, logging_level=logging.WARNING, **options)
