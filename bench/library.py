"""How fast a server lists many stores and pages through a large one: python -m bench.library"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from lasttoken.store.states import Origin, Sample
from lasttoken.store.writer import States, StoreWriter

from .machine import describe_machine
from .memory import own_peak_rss
from .plan import DEFAULT_MODEL
from .servers import Server, lasttoken_server

_ORIGIN = Origin(model="made-up", fingerprint="0", dtype="float32", position="final", final_norm=True, layer=30)
_WIDTH, _ROWS_AT_ONCE, _SMALL = 4, 10_000, 1000  # no route here reads a state, so narrow ones only save disk


def write_store(path: Path, rows: int) -> None:
    with StoreWriter(path, {}) as writer:
        for start in range(0, rows, _ROWS_AT_ONCE):
            samples = [
                Sample(
                    id=f"{row // 8}/{row % 8}",
                    group=str(row // 8),
                    question=f"What is the capital of the country that is number {row // 8} in the list?",
                    text=f"The capital of that country is the city with the number {row}.",
                    references=[f"City {row // 8}"],
                    label=1 if row % 3 else 0,
                    hit_cap=0,
                    n_tokens=14,
                )
                for row in range(start, min(start + _ROWS_AT_ONCE, rows))
            ]
            writer.append(samples, States(_ORIGIN, {_ORIGIN.layer: np.ones((len(samples), _WIDTH), np.float32)}))
        writer.commit(complete=True)


def fill(folder: Path, stores: int, rows: int) -> None:
    """Keeps what an earlier run wrote."""
    sizes = {f"rows-{size}": size for size in (_SMALL, rows)} | {f"runs/{number}": 8 for number in range(stores - 2)}
    for name, size in sizes.items():
        if not (folder / name).exists():
            write_store(folder / name, size)


def timed(server: Server, name: str, calls: list[tuple[str, dict[str, Any]]], listed: str, expected: int) -> str:
    seconds = []
    for route, query in calls:
        started = time.perf_counter()
        response = server.http.get(route, params=query, headers={"Authorization": f"Bearer {server.admin_key}"})
        seconds.append(time.perf_counter() - started)
        if (found := len(response.raise_for_status().json()[listed])) != expected:
            raise SystemExit(f"{name} gave {found} {listed}, and not {expected}")
    peak = own_peak_rss(server.pid)
    return f"| {name} | {1000 * median(seconds):.0f} | {1000 * max(seconds):.0f} | {peak / 1e6:.0f} |"


def measure(server: Server, stores: int, rows: int, repeats: int) -> None:
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # forgets the peak of loading the model
    print(f"At rest the server holds {psutil.Process(server.pid).memory_info().rss / 1e6:.0f} MB.")
    print("| Call | Median, ms | Slowest, ms | The server's peak RSS so far, MB |\n" + "| --- " * 4 + "|")
    for size in (_SMALL, rows):
        route = f"/admin/library/stores/rows-{size}"
        pages = [(route, {"offset": offset}) for offset in np.linspace(0, size - 50, 10 * repeats, dtype=int).tolist()]
        print(timed(server, f"A page of 50, from the first to the last of {size:,} rows", pages, "samples", 50))
    print(timed(server, "A search that finds nothing", [(route, {"contains": "absent"})] * repeats, "samples", 0))
    print(timed(server, f"List {stores:,} stores", [("/admin/library", {})] * repeats, "stores", stores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the largest store")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the server needs one, and no timed call uses it")
    parser.add_argument("--folder", type=Path, help="keeps the stores for another run")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        fill(folder, options.stores, options.rows)
        with lasttoken_server("--model", options.model, "--data-dir", str(folder), "--kernels=torch") as server:
            measure(server, options.stores, options.rows, options.repeats)


if __name__ == "__main__":
    main()
