"""The schedulers and the block pool, with a stand-in for the KV store and no model."""

import random

import pytest

from lasttoken.engine.local.scheduling.blocks import BLOCK_TOKENS
from lasttoken.engine.local.scheduling.cohorts import CohortScheduler
from lasttoken.engine.local.scheduling.packed import PackedScheduler
from lasttoken.engine.local.sequence import Sequence
from lasttoken.engine.protocol import Prompt, Wanted
from lasttoken.engine.sampling import Sampling


def sequence(tokens, new_tokens=0, **wanted):
    return Sequence(Prompt(tuple(tokens), Sampling(new_tokens), Wanted(final=True, **wanted)))


def advance(scheduler, step):
    for chunk in step.chunks:
        row = chunk.sequence
        row.num_computed_tokens = chunk.end
        for position in chunk.state_positions:
            row.keep_state(position, {})
        for position in chunk.logit_positions:
            if position < row.num_tokens - 1:
                row.prompt_logprobs.append(position)
            else:
                row.append(sum(row.tokens(0, row.num_tokens)) % 3)
        if row.satisfied:
            scheduler.finish(row, group := scheduler.running[row])
            if not group.running and not group.waiting:
                scheduler.remove(group)


def run_step(scheduler):
    step = scheduler.schedule()
    advance(scheduler, step)
    return [chunk.sequence for chunk in step.chunks]


def write_and_read(store, step):
    """Each slot records the prefix that it was computed from, and every read must find its own."""

    def slots(row, start, end):
        return [(p, (row.blocks[p // BLOCK_TOKENS], p % BLOCK_TOKENS)) for p in range(start, end)]

    for chunk in step.chunks:
        for position, slot in slots(chunk.sequence, chunk.start, chunk.end):
            store[slot] = chunk.sequence.tokens(0, position + 1)
    for chunk in step.chunks:
        for position, slot in slots(chunk.sequence, 0, chunk.end):
            assert store[slot] == chunk.sequence.tokens(0, position + 1)


def random_request(draw, stems, capacity):
    rows = []
    for _ in range(draw.randint(1, 4)):
        tokens = draw.choice(stems)[: draw.randint(1, capacity - 4)] + draw.choices(range(3), k=draw.randint(0, 3))
        wanted = {"logprobs_from": 1} if draw.random() < 0.2 else {}
        wanted["positions"] = frozenset([draw.randrange(len(tokens))] if draw.random() < 0.3 else [])
        new_tokens = draw.randint(0, min(40, capacity - len(tokens)))
        rows += [sequence(tokens, new_tokens, **wanted) for _ in range(draw.randint(1, 2))]
    return rows


@pytest.mark.parametrize("seed", range(150))
def test_every_sequence_ends_and_no_memory_leaks(seed):
    draw = random.Random(seed)
    packed, blocks = seed % 5 > 0, draw.randint(2, 12)
    budget, rows = draw.choice([3, 16, 50, 200]), draw.randint(1, 8)
    capacity = blocks * BLOCK_TOKENS
    scheduler = PackedScheduler(budget, rows, blocks) if packed else CohortScheduler(budget, rows, capacity, 2.0, 99)
    stems = [draw.choices(range(3), k=70) for _ in range(2)]
    store, kept = {}, {}
    for turn in range(20_000):
        event = draw.random() if turn < 60 else 1
        if event < 0.2:
            request = random_request(draw, stems, capacity)
            kept[scheduler.add(request, bulk=draw.random() < 0.3)] = request
        elif event < 0.25 and scheduler.groups:
            scheduler.remove(group := draw.choice(scheduler.groups))
            del kept[group]
        elif event < 0.35 and scheduler.running:
            scheduler.preempt(draw.choice(list(scheduler.running)))
        elif event < 0.38 and scheduler.groups:
            scheduler.take_back(scheduler.schedule())
        elif scheduler.groups:
            step = scheduler.schedule()
            assert step.chunks
            assert len(scheduler.running) <= rows
            if packed:
                assert sum(chunk.end - chunk.start for chunk in step.chunks) <= budget
                assert scheduler.used_tokens == BLOCK_TOKENS * len({b for s in scheduler.running for b in s.blocks})
                write_and_read(store, step)
            advance(scheduler, step)
        elif turn >= 60:
            break

    assert (scheduler.groups, scheduler.running, scheduler.used_tokens) == ([], {}, 0)
    for row in (row for request in kept.values() for row in request):
        assert row.satisfied
        assert len(row.output) == row.sampling.max_new_tokens
        assert set(row.end().states) == {row.num_tokens - 1, *row.wanted.positions}
        assert row.prompt_logprobs == (list(range(len(row.prompt) - 1)) if row.wanted.logprobs_from else [])
    if packed:
        assert sorted(scheduler.pool.allocate() for _ in range(blocks)) == list(range(blocks))


def test_a_shared_prefix_is_computed_once_even_inside_one_step():
    scheduler = PackedScheduler(512, 8, 100)
    scheduler.add(sequence([*range(64), row]) for row in range(8))
    assert [chunk.end - chunk.start for chunk in scheduler.schedule().chunks] == [65] + [1] * 7


def test_memory_is_taken_as_a_sequence_grows():
    scheduler = PackedScheduler(512, 8, 8)
    scheduler.add(sequence([row] * 10, new_tokens=100) for row in range(4))
    assert len(run_step(scheduler)) == 4
    assert scheduler.used_tokens == 4 * BLOCK_TOKENS


@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize(("rows", "blocks"), [(8, 1000), (100, 12)])
def test_a_large_request_cannot_shut_out_a_small_one(bulk, rows, blocks):
    scheduler = PackedScheduler(64, rows, blocks)
    scheduler.add((sequence([row] * 20, new_tokens=150) for row in range(100)), bulk)
    for _ in range(5):
        run_step(scheduler)
    scheduler.add([small := sequence([777] * 20, new_tokens=5)])
    assert small in run_step(scheduler)


def test_bulk_work_keeps_steps_small_beside_live_work_and_still_moves():
    scheduler = PackedScheduler(512, 128, 1000)
    scheduler.add((sequence([row] * 100, new_tokens=50) for row in range(64)), bulk=True)
    scheduler.add([sequence([777] * 20, new_tokens=5)])
    assert [chunk.end - chunk.start for chunk in scheduler.schedule().chunks] == [20, 16]


def test_cohorts_hold_similar_lengths_and_take_turns():
    scheduler = CohortScheduler(512, 16, 10_000, 2.0, 99)
    short, long = [sequence([1] * n, 9) for n in (10, 12)], [sequence([1] * n, 9) for n in (100, 90)]
    scheduler.add([short[0], long[0], short[1], long[1]])
    assert [run_step(scheduler) for _ in range(4)] == [short, short, long, short]
