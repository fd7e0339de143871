"""Runs the kernels' tests, the parity check and the benchmark on random weights, and writes one JSON file.

With no GPU it runs a reduced form, which shows that the parts work and measures nothing of use.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib import metadata, util
from pathlib import Path
from xml.etree import ElementTree

from .machine import describe_machine
from .plan import Plan, Record
from .results import Results
from .run import run_benchmark

FORMAT_VERSION = 1
_WIDE = {"hidden_size": 4096, "intermediate_size": 12288, "max_position_embeddings": 32768}
_SHAPES = {
    "dense-8b": _WIDE
    | {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "hybrid-9b": _WIDE
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 32}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
}
_REDUCED = (
    {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
)
_PARTS = ("engine", "one-answer", "baseline", "accuracy")
_TESTS_SHARE = 0.4  # of the time
_ROOT = Path(__file__).parents[1]


def run_tests(folder: Path, seconds: float, on_gpu: bool) -> Record:
    report = folder / "tests.xml"
    workers = ["-n", "4"] if on_gpu and util.find_spec("xdist") else []  # most of their time is compiling
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}", *workers]
    try:
        code = subprocess.run([*command, "tests/gpu"], cwd=_ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return {"passed": 0, "failed": {"pytest": f"it did not end in {seconds:.0f} s"}}
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    # A skipped test counts as failed, since only a missing Triton skips one.
    failed = {case.get("name"): case[0].get("message") for case in cases if len(case)}
    return {"passed": len(cases) - len(failed), "failed": failed or ({"pytest": f"exit code {code}"} if code else {})}


def run_shape(folder: Path, config: Record, seconds: float, on_gpu: bool) -> Results:
    (folder / "config.json").write_text(json.dumps(config if on_gpu else config | _REDUCED))
    plan = Plan(
        model=str(folder),
        workloads=("answers",),
        share=1 if on_gpu else 0.25,
        one_at_a_time=True,
        random_weights=True,
        stock_dtype="bfloat16" if on_gpu else "float32",
        repeat_under=5 if on_gpu else 0,
        overrides={} if on_gpu else {"kernels": "torch"},
    )
    return run_benchmark(plan, _PARTS, folder / "results.json", seconds, seconds)


def summary(results: Results) -> Record:
    """What a failed part would have given is left out."""
    rates = {record["part"]: record["tokens_per_second"] for record in results.of("speed")}
    found = {"failures": {record["part"]: record["reason"] for record in results.of("failure")}}
    for record in results.of("one-answer"):
        found |= {name: record[name] for name in ("kernels", "parity", "bandwidth_share", "state_cost")}
    if len(rates) == 2:
        found["times_baseline"] = rates["engine"] / rates["baseline"]
    for record in results.of("accuracy", contender="engine"):
        found |= {"state_error": record["error"], "stock_bfloat16_error": record.get("stock_bfloat16_error")}
    return found


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=570, help="for everything (default: %(default)s)")
    options = parser.parse_args()
    from .models import DEVICE, describe_gpu

    on_gpu, shapes = DEVICE == "cuda", {}
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "triton", "numpy")}
    machine = describe_gpu() + describe_machine()
    saved: Record = {"format_version": FORMAT_VERSION, "reduced": not on_gpu, "machine": machine, "versions": versions}

    def save(**more: object) -> None:
        saved.update(more, seconds=round(time.monotonic() - started))
        options.out.write_text(json.dumps(saved, indent=1))

    save(ok=False)
    with tempfile.TemporaryDirectory() as folder:
        save(tests=run_tests(Path(folder), options.seconds * _TESTS_SHARE, on_gpu))
        for name, config in _SHAPES.items():
            seconds = (started + options.seconds - time.monotonic()) / (len(_SHAPES) - len(shapes))
            results = run_shape(Path(folder), config, seconds, on_gpu)
            shapes[name] = summary(results)
            save(shapes=shapes, records=saved.get("records", {}) | {name: results.records})
    fell_back = on_gpu and any(shape.get("kernels") != "triton+graphs" for shape in shapes.values())
    save(ok=not (saved["tests"]["failed"] or fell_back or any(shape["failures"] for shape in shapes.values())))
    print(json.dumps({name: saved[name] for name in ("ok", "reduced", "seconds", "tests", "shapes")}, indent=1))
    sys.exit(not saved["ok"])


if __name__ == "__main__":
    main()
