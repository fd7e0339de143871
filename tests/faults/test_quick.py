"""The quick, seeded part of the fault suite. The long part runs the same programs on a real model."""

from collections import Counter

import pytest

from tests.faults.memory import ALLOWED_MB, measure
from tests.faults.overload import flood
from tests.faults.soak import soak
from tests.support.servers import serve

pytestmark = pytest.mark.slow


def test_a_short_soak_with_a_store_small_enough_to_preempt(tiny_llama):
    report = soak(6, 32, "--model", tiny_llama, "--kv-cache-mb", 1, compared=30)
    assert report.faults == []
    assert set(report.outcomes) == {"generate", "embed", "stream", "chat", "bad", "leave"}
    assert report.preemptions and report.compared and report.job_rows


def test_at_ten_times_the_queue_limit_the_excess_is_refused_and_the_rest_finishes(tiny_llama):
    with serve("--model", tiny_llama, "--dtype", "float32", "--max-queue", 8) as server:
        statuses = Counter(status for status, _ in flood(server.url, 80, 80))
    assert set(statuses) == {200, 429}
    assert statuses[200] >= 8


def test_unread_replies_and_large_bodies_stay_within_the_memory_limit():
    peaks = [peak for _, _, peak, _, _ in measure("8 replies|short prompts|same with an emoji", "--dtype", "float32")]
    assert len(peaks) == 3 and max(peaks) < ALLOWED_MB
