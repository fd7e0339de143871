"""Contenders take turns at each workload, so that a noisy minute hits all alike."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress

from .isolation import Records
from .plan import Plan, Record


def take_turns(contenders: Mapping[str, Records], plan: Plan, deadline: float) -> Iterator[Record]:
    """Each of `contenders` is a `time_contender` that has not begun."""
    with ExitStack() as cleanup:
        alive = {}
        for name, contender in contenders.items():
            first = next(cleanup.enter_context(closing(contender)))
            if first["kind"] == "ready":
                alive[name] = contender
            else:
                yield {"part": name} | first
        for done, workload in enumerate(plan.workloads):
            now = time.monotonic()
            yield from _rounds(alive, workload, plan, until=now + (deadline - now) / (len(plan.workloads) - done))
        for contender in alive.values():
            with suppress(StopIteration):
                next(contender)  # lets it stop its servers and delete its files


def _rounds(alive: dict[str, Records], workload: str, plan: Plan, until: float) -> Iterator[Record]:
    """After the first, a round begins only if it should end by `until`. Drops from `alive` whoever dies."""
    order = list(alive)
    for _ in range(plan.rounds):
        again = {}
        for name in order:
            record = alive[name].send(workload)
            yield {"part": name} | record
            if "workload" not in record:
                alive.pop(name).close()
            elif record["kind"] == "speed" and record["runs"][0]["seconds"] < plan.repeat_under:
                again[name] = record["runs"][-1]["seconds"]
        if time.monotonic() + sum(again.values()) > until:
            return
        order = list(reversed(again))  # a machine that slows down steadily then favours no one
