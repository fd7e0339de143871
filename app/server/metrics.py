"""What `/metrics` reports."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..api.request import Parameters
from ..service.results import Row

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ENGINE_GAUGES = {
    "waiting": "Sequences in the queue.",
    "running": "Sequences in the batch.",
    "kv_used_tokens": "Tokens held in the KV store.",
    "kv_capacity_tokens": "Tokens that the KV store can hold.",
}
_ENGINE_TOTALS = {
    "steps": "Forward passes.",
    "batch_rows": "Sequences in each step, summed. Over steps, the mean batch size.",
    "computed_tokens": "Tokens passed through the model.",
    "wasted_draft_tokens": "Tokens that speculation passed through it besides, and guessed wrong.",
    "generated_tokens": "Tokens generated.",
    "prompt_tokens": "Prompt tokens admitted.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "preemptions": "Sequences that gave up their KV memory, to be computed again.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.engine_stats: Callable[[], Any] | None = None
        self.merge: Callable[[list[Metric]], list[Metric]] = list
        """Adds what other processes count."""
        self.requests = Counter("lasttoken_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "lasttoken_request_seconds",
            "From arrival to the last byte.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token_seconds = Histogram(
            "lasttoken_first_token_seconds", "From submission to the first token.", buckets=_SECONDS, registry=registry
        )
        self.rows = Counter("lasttoken_rows", "Answers and embedded inputs returned.", ["mode"], registry=registry)
        self.capped_rows = Counter("lasttoken_capped_rows", "Rows with hit_cap 1.", ["mode"], registry=registry)
        self.decisions = Counter(
            "lasttoken_decisions", "Answered, or why not.", ["verifier", "reason"], registry=registry
        )
        self.fallbacks = Counter(
            "lasttoken_fallbacks", "Abstentions that an upstream answered.", ["verifier", "upstream"], registry=registry
        )
        self.open_requests = Gauge(
            "lasttoken_open_requests", "Requests that count against max_queue.", registry=registry
        )
        self.open_body_bytes = Gauge(
            "lasttoken_open_body_bytes", "Bytes that count against max_open_body_bytes.", registry=registry
        )
        self.open_reply_bytes = Gauge(
            "lasttoken_open_reply_bytes", "Bytes that count against max_open_reply_bytes.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_rows(self, parameters: Parameters, rows: list[Row]) -> None:
        self.rows.labels(parameters.mode).inc(len(rows))
        self.capped_rows.labels(parameters.mode).inc(sum(row.hit_cap for row in rows))
        for decision in filter(None, (row.decision for row in rows)):
            self.decisions.labels(parameters.verifier, decision.local_reason or "answered").inc()
            if parameters.fallback and decision.answered_by == parameters.fallback:
                self.fallbacks.labels(parameters.verifier, parameters.fallback).inc()

    def collect(self) -> Iterator[Metric]:
        """The engine keeps its own counts, which are read at each scrape."""
        if self.engine_stats is None:
            return
        stats = self.engine_stats()
        for family, described in ((GaugeMetricFamily, _ENGINE_GAUGES), (CounterMetricFamily, _ENGINE_TOTALS)):
            for name, description in described.items():
                yield family(f"lasttoken_{name}", description, value=getattr(stats, name))

    def families(self) -> list[Metric]:
        return self.merge(list(self._registry.collect()))

    def render(self, gauges: Iterable[tuple[str, str, dict[str, str], float]]) -> bytes:
        """`gauges` belong to the data directory, and not to a process: each a name, its help, labels and a value."""
        shared: dict[str, Metric] = {}
        for name, description, labels, value in gauges:
            shared.setdefault(name, Metric(name, description, "gauge")).add_sample(name, labels, float(value))
        return generate_latest(SimpleNamespace(collect=lambda: [*self.families(), *shared.values()]))
