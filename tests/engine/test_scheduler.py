"""The scheduler in the engine's own loop, with a stand-in for the model that checks every read of its stores."""

import random
import tracemalloc
from collections import Counter

import pytest
import torch

from lasttoken.core.errors import Cancelled
from lasttoken.engine.local.loop import Loop, StepFault
from lasttoken.engine.local.runners.base import StepOutput
from lasttoken.engine.local.scheduling.admission import PATIENCE
from lasttoken.engine.local.scheduling.memory import Memory
from lasttoken.engine.local.scheduling.scheduler import BULK_FRACTION, Scheduler
from lasttoken.engine.local.speculation import Speculation
from lasttoken.engine.local.step import BLOCK_TOKENS
from lasttoken.engine.protocol import NewToken, Prompt, Request, RowEnd, Span, Wanted
from lasttoken.engine.sampling import Sampling


def digest(tokens):
    return hash(tuple(tokens)) % 2**20


def prefix(chunk, end):
    return (chunk.sequence.tokens(0, chunk.start) + chunk.tokens)[:end]


class Bench:
    """A token's key, and a recurrent state, are a digest of the prefix that they were computed from."""

    def __init__(self, max_tokens=512, rows=128, blocks=1000, slots=0, paged=True, checked=True, speculate=False):
        self.memory = Memory(blocks, slots, paged)
        self.scheduler = Scheduler(max_tokens, rows, self.memory)
        self.loop = Loop(self.scheduler, self, speculation=Speculation(self.memory, 100) if speculate else None)
        self.checked, self.failing = checked and paged, False
        self.keys, self.states, self.events, self.chunks = {}, {}, {}, []

    def add(self, *prompts, new_tokens=0, n=1, bulk=False, **wanted):
        sampling, wanted = Sampling(max_new_tokens=new_tokens), Wanted((0,), final=True, **wanted)
        request = Request(tuple(Prompt(tuple(tokens), sampling, wanted) for tokens in prompts), n, bulk)
        self.events[request] = []
        self.loop.add(request)
        return request

    def step(self):
        try:
            news = self.loop.step()
        except StepFault as fault:
            if not self.failing:
                raise fault.cause from None
            news, self.failing = fault.news, False
        for request, events in news.items():
            self.events[request] += events
        return [chunk.end - chunk.start for chunk in self.chunks]

    def steps_until_done(self, request, between=lambda: None):
        for steps in range(5000):
            if request not in self.loop.groups:
                return steps
            between()
            self.step()
        pytest.fail("the request never ended")

    def retain(self, running):
        pass

    def run(self, step):
        self.chunks = step.chunks
        assert step.chunks
        if self.failing:
            raise MemoryError
        if self.checked:
            self.check(step)
        states = [[digest(prefix(c, p + 1))] for c in step.chunks for p in c.state_positions]
        following = [digest(prefix(c, p + 1)) % 3 for c in step.chunks for p in c.logit_positions]
        return StepOutput({0: torch.tensor(states).view(-1, 1)} if states else {}, [torch.eye(8)[following]])

    def check(self, step):
        self.keys |= {target: dict(self.keys[source]) for target, source in step.block_copies.items()}
        self.states |= {t: digest([]) if s is None else self.states[s] for t, s in step.slot_copies.items()}
        for chunk in step.chunks:
            for p in range(chunk.start, chunk.end):
                block = self.keys.setdefault(chunk.blocks[p // BLOCK_TOKENS], {})
                block[p % BLOCK_TOKENS] = digest(prefix(chunk, p + 1))
        for chunk in step.chunks:
            tokens = prefix(chunk, chunk.end)
            for p in range(chunk.end):
                assert self.keys[chunk.blocks[p // BLOCK_TOKENS]][p % BLOCK_TOKENS] == digest(tokens[: p + 1])
            if self.memory.slots.size:
                assert self.states[chunk.slot] == digest(tokens[: chunk.start])
                self.states[chunk.slot] = digest(tokens)


def add_at_random(bench, draw, stems, capacity):
    lengths = [draw.randint(1, capacity - 4) for _ in range(draw.randint(1, 3))]
    prompts = [draw.choice(stems)[:length] + draw.choices(range(3), k=draw.randint(0, 3)) for length in lengths]
    shortest, longest = min(map(len, prompts)), max(map(len, prompts))
    return bench.add(
        *prompts,
        new_tokens=draw.randint(0, min(20, capacity - longest)),
        n=draw.choice([1, 1, 3]),
        bulk=draw.random() < 0.3,
        logprobs_from=1 if draw.random() < 0.2 else None,
        positions=frozenset([draw.randrange(shortest)] if draw.random() < 0.3 else []),
        span=Span(draw.randint(0, shortest), mean=True, every=draw.randint(0, 3)) if draw.random() < 0.3 else None,
    )


def assert_whole(request, events):
    ends = {event.row: event for event in events if isinstance(event, RowEnd)}
    assert sorted(ends) == list(range(len(request.prompts) * request.n))
    for row, end in ends.items():
        prompt = request.prompts[row // request.n]
        tokens = [*prompt.tokens, *(e.id for e in events if isinstance(e, NewToken) and e.row == row)]
        assert len(tokens) == len(prompt.tokens) + prompt.sampling.max_new_tokens
        assert all(tokens[p] == digest(tokens[:p]) % 3 for p in range(len(prompt.tokens), len(tokens)))
        positions = {len(tokens) - 1, *prompt.wanted.positions}
        if (span := prompt.wanted.span) and span.start < len(tokens):
            values = [digest(tokens[: p + 1]) for p in range(span.start, len(tokens))]
            assert end.mean[0][0] == pytest.approx(sum(values) / len(values))
            positions.update(range(span.start + span.every - 1, len(tokens), span.every) if span.every else ())
        assert {p: state[0][0] for p, state in end.states.items()} == {p: digest(tokens[: p + 1]) for p in positions}
        assert len(end.prompt_logprobs) == (len(prompt.tokens) - 1 if prompt.wanted.logprobs_from else 0)


@pytest.mark.parametrize("seed", range(60))
def test_every_row_ends_with_its_own_results_and_no_memory_leaks(seed):
    draw = random.Random(seed)
    paged, blocks, slots = seed % 5 > 0, draw.randint(2, 16), draw.choice([0, 0, 1, 3, 9])
    budget, rows = draw.choice([5, 16, 50, 200]), draw.randint(1, 8)
    bench = Bench(budget, rows, blocks, slots, paged, speculate=paged and not slots and seed % 3 > 0)
    stems = [draw.choices(range(3), k=70) for _ in range(2)]
    scheduler = bench.scheduler
    for turn in range(20_000):
        event = draw.random() if turn < 40 else 1
        if event < 0.2:
            add_at_random(bench, draw, stems, blocks * BLOCK_TOKENS)
        elif event < 0.25 and bench.loop.groups:
            bench.loop.fail(request := draw.choice(list(bench.loop.groups)), Cancelled())
            del bench.events[request]
        elif event < 0.35 and scheduler.running:
            scheduler.admission.preempt(draw.choice(list(scheduler.running)))
        elif bench.loop.groups:
            bench.failing = event < 0.38
            sizes = bench.step()
            assert len(sizes) <= rows
            assert sum(sizes) <= budget or not paged
            held = {block for lease in bench.memory.leases.values() for block in lease.blocks}
            assert scheduler.used_tokens == BLOCK_TOKENS * len(held)
        elif turn >= 40:
            break

    assert (scheduler.groups, scheduler.running, scheduler.used_tokens) == ({}, {}, 0)
    assert bench.loop.stats.cached_tokens <= bench.loop.stats.prompt_tokens
    for request, events in bench.events.items():
        assert_whole(request, events)
    for pool in (bench.memory.blocks, bench.memory.slots):
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))


@pytest.mark.parametrize("seed", range(12))
def test_waiting_is_bounded_however_many_arrive_later(seed):
    """Only rows that came earlier can hold a request up, and each of those is short."""
    draw = random.Random(seed)
    blocks, new_tokens = draw.randint(6, 30), 10
    bench = Bench(256, draw.randint(2, 16), blocks, draw.choice([0, 6]), paged=seed % 3 > 0, checked=False)

    def crowd():
        if len(bench.loop.groups) < 8:
            prompts = [draw.choices(range(3), k=draw.randint(1, 40)) for _ in range(draw.randint(1, 2))]
            bench.add(*prompts, new_tokens=draw.randint(1, new_tokens))

    for _ in range(20):
        crowd()
        bench.step()
    earlier, bulk = len(bench.loop.groups), seed % 2 == 0
    length = draw.choice([5, blocks * BLOCK_TOKENS - 1])
    own_steps = length * (BULK_FRACTION if bulk else 1) // 256 + 4
    request = bench.add(draw.choices(range(3), k=length), new_tokens=1, bulk=bulk)
    assert bench.steps_until_done(request, crowd) <= PATIENCE + earlier * (new_tokens + 3) + own_steps


def test_a_shared_prefix_is_computed_once_even_inside_one_step():
    bench = Bench()
    bench.add(*([*range(64), row] for row in range(8)))
    assert bench.step() == [65] + [1] * 7


def test_recurrent_rows_wait_for_the_state_where_their_prompts_part():
    bench = Bench(slots=16)
    bench.add(*([*range(70), *[row] * 20] for row in range(8)))
    assert [bench.step() for _ in range(3)] == [[64], [16] * 8, [10] * 8]


@pytest.mark.parametrize("slots", [0, 16])
def test_answers_fork_at_the_prompts_last_token(slots):
    bench = Bench(slots=slots)
    bench.steps_until_done(bench.add(range(37), new_tokens=2, n=8))
    assert bench.loop.stats.computed_tokens == 37 + 8 * 2


def test_rows_share_their_prompts_tokens():
    bench, prompts = Bench(blocks=5000, checked=False), [tuple([row] * 32_000) for row in range(64)]
    tracemalloc.start()
    bench.add(*prompts, new_tokens=4, n=256)
    bench.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 2**20


@pytest.mark.parametrize("paged", [True, False])
def test_admission_counts_recurrent_state(paged):
    bench = Bench(slots=4, paged=paged)
    bench.add(*([row] * 10 for row in range(20)), new_tokens=5)
    assert len(bench.step()) == 4 - paged  # one slot is left for saved states


def test_memory_is_taken_as_a_sequence_grows():
    bench = Bench(blocks=8)
    bench.add(*([row] * 10 for row in range(4)), new_tokens=100)
    assert len(bench.step()) == 4
    assert bench.scheduler.used_tokens == 4 * BLOCK_TOKENS


def test_a_rows_own_blocks_are_no_prefix_hit_after_preemption():
    bench = Bench()
    request = bench.add(range(100), new_tokens=5)
    bench.step()
    bench.scheduler.admission.preempt(*bench.scheduler.running)
    bench.steps_until_done(request)
    assert bench.loop.stats.cached_tokens == 0


@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize(("rows", "blocks"), [(8, 1000), (100, 12)])
def test_a_large_request_cannot_shut_out_a_small_one(bulk, rows, blocks):
    bench = Bench(64, rows, blocks, checked=False)
    bench.add(*([row] * 20 for row in range(100)), new_tokens=150, bulk=bulk)
    for _ in range(5):
        bench.step()
    assert bench.steps_until_done(bench.add([777] * 20, new_tokens=5)) <= 7


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("waited", [1, 2 * PATIENCE])
def test_a_prompt_that_cannot_fit_evicts_nobody_and_is_passed(paged, waited):
    def steps_of_a_small_request(large):
        bench = Bench(blocks=1000, paged=paged, checked=False)
        bench.add([999] * 3000, new_tokens=300)
        bench.add(*([row] * 4 for row in range(63)), new_tokens=300)
        for _ in range(10):
            bench.step()
        if large:
            bench.add([888] * 14_000, new_tokens=1)
        for _ in range(waited):
            bench.step()
        return bench.steps_until_done(bench.add([777] * 5, new_tokens=5)), bench.loop.stats.preemptions

    assert steps_of_a_small_request(large=True) == steps_of_a_small_request(large=False) == (6, 0)


def test_bulk_work_keeps_steps_small_beside_live_work():
    bench = Bench()
    bench.add(*([row] * 100 for row in range(64)), new_tokens=50, bulk=True)
    bench.add([777] * 20, new_tokens=5)
    assert bench.step() == [512 // BULK_FRACTION, 20]


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(("rows", "new_tokens"), [(128, 0), (128, 30), (8, 0)])
def test_bulk_work_gets_its_share_under_endless_live_prefill(paged, rows, new_tokens):
    bench, tokens = Bench(rows=rows, blocks=3000, paged=paged, checked=False), Counter()
    bench.add(*([row] * 300 for row in range(1000)))
    bench.step()
    bench.add(*([-row] * 100 for row in range(1, 200)), new_tokens=new_tokens, bulk=True)
    for _ in range(150):
        bench.step()
        for chunk in bench.chunks:
            tokens[chunk.bulk] += chunk.end - chunk.start
    assert 0.5 <= tokens[True] / tokens.total() * BULK_FRACTION <= 1.1


def test_a_pruned_row_ends_where_it_is_with_its_state():
    bench = Bench()
    request = bench.add(range(20), new_tokens=50, n=2)
    for _ in range(3):
        bench.step()
    bench.loop.prune(request, {1})
    bench.step()
    (end,) = (event for event in bench.events[request] if isinstance(event, RowEnd))
    assert (end.row, end.reason, list(end.states), len(bench.scheduler.running)) == (1, "pruned", [22], 1)
