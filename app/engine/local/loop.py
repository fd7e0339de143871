"""Schedule, run, record: one step at a time, on whichever thread calls it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ...core.errors import LasttokenError, NonFiniteOutput
from ..protocol import EngineStats, Event, Failure, Request
from .outcome import Outcome, record
from .runners.base import Runner
from .scheduling.groups import SequenceGroup
from .scheduling.scheduler import Scheduler
from .sequence import Decode, Sequence
from .speculation import Speculation, token_by_token
from .steering import Steering
from .step import Step

News = dict[Request, list[Event]]


@dataclass
class StepFault(Exception):
    """A step did not run to its end. Every sequence is waiting again, with all that it had got."""

    cause: Exception
    news: News
    requests: set[Request]  # those in the step
    tokens: int


class Loop:
    """The engine serves with it, and the parity check drives the very same code."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, decode: Decode | None = None, speculation: Speculation | None = None
    ) -> None:
        self.scheduler = scheduler
        self.stats = EngineStats(kv_capacity_tokens=scheduler.capacity_tokens)
        self.groups: dict[Request, SequenceGroup] = {}
        self._requests: dict[SequenceGroup, Request] = {}
        self._runner = runner
        self._decode = decode
        self._speculation = speculation
        self.step_tokens = 0  # of the step under way, or the last
        self._steering = Steering()

    def add(self, request: Request) -> None:
        n = request.n
        firsts = (Sequence(prompt, index * n, n - 1, self._decode) for index, prompt in enumerate(request.prompts))
        group = self.groups[request] = self.scheduler.add(firsts, request.bulk)
        self._requests[group] = request
        self.stats.prompt_tokens += n * sum(len(prompt.tokens) for prompt in request.prompts)
        self._take_stock()

    def fail(self, request: Request, error: LasttokenError) -> News:
        if request not in self.groups:
            return {}
        self._remove(request)
        self._take_stock()
        return {request: [Failure(error)]}

    def prune(self, request: Request, rows: Collection[int]) -> News:
        if not (group := self.groups.get(request)):
            return {}
        chosen = [sequence for sequence in (*group.running, *group.waiting) if sequence.row in rows]
        for sequence in chosen:
            sequence.prune()
        ends = self._end_satisfied(group, chosen)
        self._take_stock()
        return {request: ends} if ends else {}

    def step(self) -> News:
        step, outcome = self.scheduler.schedule(), Outcome()
        drafted = self._speculation.drafted(step, self.scheduler.max_tokens) if self._speculation else step
        kept, self.step_tokens = 0, drafted.tokens
        try:
            for part, output in token_by_token(drafted, self._runner.run(drafted)):
                record(outcome, part, output, self._steering)
                kept += part.tokens
        except Exception as error:
            requests = {self._requests[self.scheduler.running[chunk.sequence]] for chunk in step.chunks}
            news = self._settle(step, outcome)
            self.scheduler.start_again(step.chunks if len(requests) > 1 else ())
            self._take_stock()
            raise StepFault(error, news, requests, drafted.tokens) from None
        stats = self.stats
        stats.steps += 1
        stats.batch_rows += len(step.chunks)
        stats.computed_tokens += kept
        stats.wasted_draft_tokens += drafted.tokens - kept
        return self._settle(step, outcome)

    def _settle(self, step: Step, outcome: Outcome) -> News:
        self.scheduler.complete(step, outcome.forks)
        news: News = defaultdict(list)
        groups = {chunk.sequence: self.scheduler.running[chunk.sequence] for chunk in step.chunks}
        for sequence in outcome.broken:
            self.scheduler.memory.forget_prefixes()
            if request := self._requests.get(groups[sequence]):
                cause = f"the model gave a non-finite state or logits for row {sequence.row}; try a wider dtype"
                news.update(self.fail(request, NonFiniteOutput(cause, "inputs")))
        for sequence, error in outcome.refused.items():
            if request := self._requests.get(groups[sequence]):
                news.update(self.fail(request, error))
        for sequence, group in groups.items():
            if request := self._requests.get(group):
                twins = outcome.forks.get(sequence, [])
                if events := outcome.events[sequence] + self._end_satisfied(group, [*twins, sequence]):
                    news[request] += events
        self.stats.generated_tokens += outcome.generated
        self._take_stock()
        return news

    def _end_satisfied(self, group: SequenceGroup, sequences: list[Sequence]) -> list[Event]:
        ended = [sequence for sequence in sequences if sequence.satisfied]
        for sequence in ended:
            self.scheduler.finish(sequence, group)
        if not group.running and not group.waiting:
            self._remove(self._requests[group])
        return [sequence.end() for sequence in ended]

    def _remove(self, request: Request) -> None:
        group = self.groups.pop(request)
        del self._requests[group]
        self.scheduler.remove(group)

    def _take_stock(self) -> None:
        stats, scheduler = self.stats, self.scheduler
        self._runner.retain(scheduler.running)
        stats.waiting = sum(len(group.waiting) for group in scheduler.groups)
        stats.running = len(scheduler.running)
        stats.kv_used_tokens = scheduler.used_tokens
        stats.cached_tokens = scheduler.memory.cached_tokens
        stats.preemptions = scheduler.admission.preemptions
