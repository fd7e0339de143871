"""The tables and sentences of the sections."""

import statistics
from collections.abc import Iterator

from ..plan import Record
from ..results import Results
from .markdown import gigabytes, label, milliseconds, rate, table


def accuracy(results: Results) -> Iterator[str]:
    rows = []
    for record in results.of("accuracy"):
        stock = record.get("stock_bfloat16_error")
        errors = [f"{record['error']:.2g}", "-" if stock is None else f"{stock:.2g}"]
        rows.append([label(record["contender"]), record["precision"], record["rows"], *errors])
    header = ["Contender", "Precision", "Rows checked", "Largest difference from stock float32"]
    yield table([*header, "Stock bfloat16's own"], rows)
    for record in results.of("state-cost"):
        share = record["added_seconds"] / record["generation_seconds"]
        yield (
            f"The state adds {milliseconds(record['added_seconds'])} ms to a {record['tokens']}-token generation of "
            f"{milliseconds(record['generation_seconds'])} ms, as a median of {record['pairs']} pairs: {share:.1%}."
        )


def products(results: Results) -> Iterator[str]:
    if records := results.of("products"):
        header = ["Tokens per second, by rows per step", *(str(rows) for rows, _ in records[0]["rates"])]
        yield table(header, ([record["kernel"], *(rate(value) for _, value in record["rates"])] for record in records))


def load(results: Results) -> Iterator[str]:
    header = ["Server", "Clients", "Requests", "Tokens per second", "First token p50 (ms)", "p99"]
    rows = [
        [
            *(record["contender"], record["clients"], record["requests"], rate(record["tokens_per_second"])),
            *map(milliseconds, record["first_token_seconds"] + record["gap_seconds"]),
        ]
        for record in results.of("load")
    ]
    yield table([*header, "Between tokens p50 (ms)", "p99"], rows)


def long_work(results: Results) -> Iterator[str]:
    for record in results.of("long-prompt"):
        seconds = record["first_token_seconds"]
        after = f", then {milliseconds(record['gap_seconds'])} ms per token" if record["gap_seconds"] else ""
        yield (
            f"A prompt of {record['tokens']:,} tokens: {seconds:.1f} s to the first token "
            f"({rate(record['tokens'] / seconds)} tokens per second){after}. Peak RSS {gigabytes(record['peak_rss'])}."
        )
    for record in results.of("long-answer"):
        windows = record["windows"]
        series = {"lasttoken, whole step": "seconds", "torch's attention alone": "attention"}
        rows = [
            [name, *(milliseconds(window[key]) for window in windows), f"{_growth(windows, key):.2f}"]
            for name, key in series.items()
        ]
        contexts = [f"{window['context']:,}" for window in windows]
        yield table(["ms per token, by context", *contexts, "Growth per 1,000 tokens"], rows)
        yield (
            f"An answer of {record['tokens']:,} sampled tokens, sent again {record['requests'] - 1} times where the "
            "model ended it early."
        )


def _growth(windows: list[Record], key: str) -> float:
    """Milliseconds per 1,000 tokens of context."""
    contexts, costs = [window["context"] for window in windows], [window[key] for window in windows]
    return statistics.linear_regression(contexts, costs).slope * 1e6


def memory(results: Results) -> Iterator[str]:
    cases = {}
    if peaks := [record["peak_rss"] for record in results.of("speed", part="lasttoken")]:
        cases["the workloads"] = max(peaks)
    for record in results.of("memory"):
        speed = rate(record["tokens_per_second"])
        cases[f"answers with {record['rows']} rows in one request, at {speed} tokens per second"] = record["peak_rss"]
    rows = [[case, gigabytes(peak)] for case, peak in cases.items()]
    yield table(["lasttoken on", "Peak RSS"], rows)


def failures(results: Results) -> Iterator[str]:
    rows = [[record["part"], record.get("workload", ""), record["reason"]] for record in results.of("failure")]
    yield table(["Part", "Workload", "Reason"], rows)
