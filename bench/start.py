"""The time from launch to the first answer, and the peak memory, beside another checkout's.

    python -m bench.start --model HuggingFaceTB/SmolLM2-1.7B-Instruct --beside ../released

A checkout's first start checks the model, and compiles the kernels if it must, so it is reported apart.
Later starts take turns.
"""

import argparse
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from lasttoken.core.settings import DEFAULT_MODEL

from .servers import run_server

_FIRST = {"inputs": "What is the capital of France?", "parameters": {"max_new_tokens": 1}}
# Full steps, so that the peak has the working memory of a busy server in it.
_LOAD = {"inputs": [list(range(n, n + 64)) for n in range(1, 9)], "parameters": {"mode": "embed"}}


@dataclass(frozen=True)
class Start:
    seconds: float
    peak_bytes: int


def start(packages: Path, flags: list[str]) -> Start:
    """`packages` is a folder that has the checkout's `app` as `lasttoken`."""
    with tempfile.TemporaryDirectory() as data:
        own = {"PYTHONPATH": packages, "LASTTOKEN_DATA_DIR": data, "HF_ASSETS_CACHE": packages / "notes"}
        env = os.environ | {name: str(path) for name, path in own.items()}
        launched = time.perf_counter()
        with run_server([sys.executable, "-P", "-m", "lasttoken", "serve", *flags], env) as server:
            server.post("/predict", _FIRST)
            seconds = time.perf_counter() - launched
            server.post("/predict", _LOAD)
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text())
    assert peak
    return Start(seconds, 1024 * int(peak[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--beside", type=Path, help="a checkout of another version")
    parser.add_argument("--runs", type=int, default=3, help="warm starts of each")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1]} | ({"beside": options.beside} if options.beside else {})
    flags = ["--model", options.model, "--dtype", options.dtype]
    starts: dict[str, list[Start]] = {name: [] for name in checkouts}
    # The same path at every run, since numba finds its compiled kernels by it.
    scratch = Path(__file__).parents[1] / ".start_cache"
    shutil.rmtree(scratch, ignore_errors=True)
    for name, checkout in checkouts.items():
        (scratch / name).mkdir(parents=True)
        (scratch / name / "lasttoken").symlink_to(checkout.resolve() / "app")
    for _ in range(1 + options.runs):
        for name in checkouts:
            starts[name].append(start(scratch / name, flags))
    print(f"{options.model}, dtype {options.dtype}\n")
    print("| checkout | first start, s | its peak, GB | warm start, s | range | its peak, GB |\n" + "| --- " * 6 + "|")
    for name, (first, *warm) in starts.items():
        times = sorted(each.seconds for each in warm)
        print(
            f"| {name} | {first.seconds:.1f} | {first.peak_bytes / 1e9:.2f} | {statistics.median(times):.2f} "
            f"| {times[0]:.2f} to {times[-1]:.2f} | {max(each.peak_bytes for each in warm) / 1e9:.2f} |"
        )


if __name__ == "__main__":
    main()
