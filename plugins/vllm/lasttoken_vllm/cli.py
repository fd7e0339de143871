"""`lasttoken-vllm serve`: `vllm serve`, with the plugin's parts switched on."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

from . import NAME, ROUTES, __version__
from .layers import parse_layers
from .versions import version_fault

_OURS = {"--worker-cls": f"{__package__}.worker.Worker", "--scheduler-cls": f"{__package__}.scheduler.scheduler"}
_DEFAULTS = {
    "--host": "127.0.0.1",
    "--port": "8001",
    "--scheduling-policy": "priority",  # callers go before jobs
    "--structured-outputs-config": '{"backend": "guidance"}',  # lasttoken's grammars are llguidance's
    "--disable-access-log-for-endpoints": f"{ROUTES}/status",
}


def vllm_arguments(arguments: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(prog="lasttoken-vllm", description="vLLM as an engine of lasttoken.")
    parser.add_argument("--version", action="version", version=__version__)
    serve = parser.add_subparsers(required=True, dest="command").add_parser(
        "serve",
        help="serve a model",
        usage="lasttoken-vllm serve MODEL [--layers LAYERS] [any option of vllm serve]",
        description="Runs `vllm serve` on 127.0.0.1:8001. Then run `lasttoken serve --vllm-url http://127.0.0.1:8001`.",
        allow_abbrev=False,
    )
    serve.add_argument(
        "--layers",
        type=parse_layers,
        default=[],
        help="layers to offer beside the last, such as 20,40, or all; any of them also allows final_norm: false",
    )
    serve.add_argument("--additional-config", "--additional_config", type=json.loads, default={}, metavar="JSON")
    own, passed = parser.parse_known_args(arguments)
    if not passed:
        serve.error("name a model")

    given = {part.partition("=")[0].partition(".")[0].replace("_", "-") for part in passed}
    for flag in given & _OURS.keys():
        serve.error(f"{flag} is taken: the plugin reads states through it")
    # The layers travel in additional_config, since that is part of the key of vLLM's cache of compiled graphs.
    flags = _OURS | _DEFAULTS | {"--additional-config": json.dumps(own.additional_config | {NAME: own.layers})}
    given.discard("--additional-config")
    return ["serve", *passed, *(part for flag, value in flags.items() if flag not in given for part in (flag, value))]


def _allowed_plugins() -> str:
    """A plugin with routes loads only by name, and naming one shuts out those that load by default."""
    if named := os.environ.get("VLLM_PLUGINS"):
        return f"{named},{NAME}"
    groups = [group for group in entry_points().groups if group.startswith("vllm.") and "endpoint" not in group]
    return ",".join([NAME, *(plugin.name for group in groups for plugin in entry_points(group=group))])


def main() -> None:
    arguments = vllm_arguments(sys.argv[1:])
    if fault := version_fault():
        sys.exit(f"Error: {fault}")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments]
    os.execve(sys.executable, command, os.environ | {"VLLM_PLUGINS": _allowed_plugins()})
