"""What a verifier costs to train and to serve: python -m bench.verifier_cost"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from lasttoken.store.states import Origin, Sample
from lasttoken.store.writer import States, StoreWriter
from lasttoken.verifier.heads import Head
from lasttoken.verifier.verifier import WEIGHTS, Verifier
from lasttoken.verifier.versions import Verifiers

from .machine import describe_machine
from .memory import PeakRss

WIDTH, DEPTH, ANSWERS = 576, 30, 8
_ORIGIN = Origin(model="made-up", fingerprint="0", dtype="float32", position="final", final_norm=True, layer=DEPTH)


def write_store(path: Path, states: int, layers: int) -> None:
    """States with a falling spectrum and a part shared within each group, as a model's have."""
    random = np.random.default_rng(0)
    mixing = (random.normal(size=(WIDTH, WIDTH)) / np.arange(1, WIDTH + 1)[:, None] ** 0.5).astype(np.float32)
    labels = (random.random(states) < 0.35).astype(int)
    signal = labels[:, None] * random.normal(size=WIDTH) * 0.08

    def layer() -> np.ndarray:
        shared = random.normal(size=(states // ANSWERS + 1, WIDTH)).repeat(ANSWERS, axis=0)[:states]
        return (shared + random.normal(size=(states, WIDTH)) + signal).astype(np.float32) @ mixing

    samples = [
        Sample(
            id=str(row),
            group=str(row // ANSWERS),
            question=f"Question {row // ANSWERS}",
            text=" ".join(map(str, random.integers(5000, size=12))),
            label=label,
            hit_cap=0,
            n_tokens=int(random.integers(2, 30)),
            mean_logprob=-random.random(),
        )
        for row, label in enumerate(labels.tolist())
    ]
    by_layer = {number: layer() for number in range(DEPTH - layers + 1, DEPTH)}
    with StoreWriter(path, {}) as writer:
        writer.append(samples, States(_ORIGIN, by_layer | {DEPTH: layer()}, layer()))
        writer.commit(complete=True)


def training(states: int, layers: int) -> str:
    """The whole command at its defaults, from its start to its report."""
    with tempfile.TemporaryDirectory() as folder:
        write_store(Path(folder, "store"), states, layers)
        flags = ["--store", f"{folder}/store", "--name", "timed", "--data-dir", folder]
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "lasttoken", "train-verifier", *flags], stdout=subprocess.DEVNULL
        )
        with PeakRss(process.pid) as peak:
            if process.wait():
                raise SystemExit("Training failed")
        return f"| {states} | {layers} | {time.perf_counter() - started:.0f} | {peak.bytes / 1e6:.0f} |"


def scoring(repeats: int) -> None:
    """Requests with and without a score take turns. The score's own time is below their noise, so it is timed too."""
    from lasttoken import EndpointHandler
    from lasttoken.verifier.fit.selection import UNITS

    with tempfile.TemporaryDirectory() as folder:
        handler = EndpointHandler(data_dir=folder)
        reply = handler({"inputs": "A", "parameters": {"mode": "embed"}})
        width, units, random = len(reply["hidden"][0]), UNITS["mlp"], np.random.default_rng(0)
        head = Head(*(random.random(shape) + 1 for shape in (width, width, width, (width, units), units, units, 1)))
        origin = Origin.model_validate(reply)
        (path := Path(folder, "verifiers", "timed")).mkdir(parents=True)
        (path / WEIGHTS).write_bytes(
            Verifier(head, origin.layer // 2, **origin.model_dump(exclude={"layer"})).to_bytes()
        )
        verifiers = Verifiers(path.parent)

        print("| Request | Plain, ms | Scored, ms | Median paired difference | Scoring alone |\n" + "| --- " * 5 + "|")
        for name, rows, parameters in (
            ("embed a sentence", 1, {"mode": "embed"}),
            ("best of 8, 8 tokens", 8, {"n": 8, "max_new_tokens": 8, "temperature": 0.8, "seed": 0}),
        ):
            seconds = np.zeros((repeats, 3))
            for turn in range(repeats):
                for scored in (turn % 2, 1 - turn % 2):
                    inputs = f"{1000 + 2 * turn + scored} is a number: tell me a story about it."
                    started = time.perf_counter()
                    handler({"inputs": inputs, "parameters": parameters | {"verifier": "timed" if scored else None}})
                    seconds[turn, scored] = time.perf_counter() - started
                started = time.perf_counter()
                verifiers.get("timed").score(np.ones((rows, width), np.float32))
                seconds[turn, 2] = time.perf_counter() - started
            plain, with_score, alone = np.median(seconds, axis=0)
            added = median(seconds[:, 1] - seconds[:, 0])
            shares = f"{added / plain:+.2%} | {alone / plain:.2%}"
            print(f"| {name} | {1000 * plain:.1f} | {1000 * with_score:.1f} | {shares} |")
        handler.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=20_000)
    parser.add_argument("--layers", type=int, nargs="*", default=[2, 30], help="stored layers, one run for each")
    parser.add_argument("--repeats", type=int, default=40, help="pairs of requests; 0 skips them")
    options = parser.parse_args()
    print(describe_machine())
    print("| States | Stored layers | Seconds | Peak RSS, MB |\n" + "| --- " * 4 + "|")
    for layers in options.layers:
        print(training(options.states, layers), flush=True)
    if options.repeats:
        scoring(options.repeats)


if __name__ == "__main__":
    main()
