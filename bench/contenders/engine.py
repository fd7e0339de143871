"""lasttoken's engine alone, on token ids: needs no tokenizer, network, FastAPI or pydantic."""

from contextlib import ExitStack

from lasttoken import __version__
from lasttoken.engine.local.build import EngineOptions, build_engine
from lasttoken.engine.local.core import Submission
from lasttoken.engine.local.sequence import Sampling, Sequence, Wanted
from lasttoken.model.hardware import fastest_cpu_dtype

from ..models import DEVICE, end_token_ids, load_model
from ..plan import Plan
from ..workloads import Workload
from .base import Contender, Output, process_age


class InProcessEngine(Contender):
    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self.precision = "bfloat16" if DEVICE == "cuda" else str(fastest_cpu_dtype()).removeprefix("torch.")
        self._engine, facts = build_engine(self._load, EngineOptions())
        cleanup.callback(self._engine.close)
        self._depth = facts.depth
        self.version = f"lasttoken {__version__}, {facts.runner} runner, {facts.kernels} kernels"
        self.startup_seconds = process_age()

    def _load(self) -> object:
        model = load_model(self.plan, self.precision)
        self._end_tokens = frozenset(end_token_ids(model))
        return model

    def clear_prefix_cache(self, workload: Workload) -> None:
        self._engine.forget_prefixes()

    def run(self, workload: Workload) -> Output:
        sampling = Sampling(workload.max_new_tokens, self._end_tokens, workload.temperature)
        wanted = Wanted(layers=(self._depth,), final=True)
        rows = [Sequence(list(ids), sampling, wanted, seed=(row,)) for row, ids in enumerate(workload.row_prompts)]
        submission = Submission(rows)
        self._engine.submit(submission)
        submission.done.result()
        if submission.error:
            raise submission.error
        states = [row.states[len(row.tokens) - 1][self._depth].tolist() for row in rows]
        return Output([row.tokens[row.prompt_length :] for row in rows], states)
