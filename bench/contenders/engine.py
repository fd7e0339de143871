"""lasttoken's engine alone, on token ids: needs no tokenizer, network, FastAPI or pydantic."""

from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue

from lasttoken import __version__
from lasttoken.engine.local.build import EngineOptions, build_engine
from lasttoken.engine.protocol import Event, Failure, NewToken, Prompt, Request, RowEnd, Wanted
from lasttoken.engine.sampling import Sampling

from ..machine import has_bfloat16
from ..models import DEVICE, end_token_ids, load_model
from ..plan import Plan
from ..workloads import Workload
from .base import Contender, Output, process_age


class InProcessEngine(Contender):
    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self.precision = "bfloat16" if DEVICE == "cuda" or has_bfloat16() else "float32"
        options = {name: value for name, value in plan.overrides.items() if hasattr(EngineOptions, name)}
        self._engine = build_engine(self._load, EngineOptions(**options))
        facts = self.facts = self._engine.facts
        cleanup.callback(self._engine.close)
        self._depth = facts.depth
        self.version = f"lasttoken {__version__}, {facts.runner} runner, {facts.kernels} kernels"
        self.startup_seconds = process_age()

    def _load(self) -> object:
        model = load_model(self.plan, self.precision)
        self._end_tokens = frozenset(end_token_ids(model))
        return model

    def clear_prefix_cache(self, workload: Workload) -> None:
        self._engine.clear_prefix_cache()

    def run(self, workload: Workload, with_states: bool = True) -> Output:
        ends = frozenset() if workload.ignore_eos else self._end_tokens
        sampling = Sampling(max_new_tokens=workload.max_new_tokens, end_tokens=ends, temperature=workload.temperature)
        wanted = Wanted(layers=(self._depth,), final=True) if with_states else Wanted()
        prompts = tuple(Prompt(tuple(ids), sampling, wanted, seed) for seed, ids in enumerate(workload.prompts))
        heard: SimpleQueue[Sequence[Event]] = SimpleQueue()
        self._engine.submit(Request(prompts, workload.n), heard.put)
        answers: list[list[int]] = [[] for _ in workload.row_prompts]
        states = {}
        while len(states) < len(answers):
            for event in heard.get():
                match event:
                    case NewToken():
                        answers[event.row].append(event.id)
                    case RowEnd():
                        states[event.row] = event.states[max(event.states)][self._depth].tolist() if with_states else []
                    case Failure():
                        raise event.error
        return Output(answers, [states[row] for row in range(len(answers))])
