"""CTranslate2's generator. On a CPU its only precision above 8 bits is float32."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import ctranslate2

from ..machine import cores
from ..plan import Plan
from ..workloads import Workload
from .base import Contender, Output, process_age


class CTranslate2(Contender):
    defaults: ClassVar = {"batch_size": 32, "replicas": 1, "static_prompt": True}
    by_workload: ClassVar = {"embed": {"batch_size": 1}}
    precision = "float32"

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self.version = f"CTranslate2 {ctranslate2.__version__}"
        self._import_seconds = process_age()
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "model"
        # In another process, so that converting counts toward neither memory nor start-up.
        convert = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", plan.model]
        done = subprocess.run([*convert, "--output_dir", self._folder], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The model did not convert: {done.stderr[-500:]}")
        self._vocabulary = json.loads((self._folder / "vocabulary.json").read_text(encoding="utf-8"))

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        started = time.perf_counter()
        replicas = min(self.settings["replicas"], cores())
        self._generator: Any = None  # frees the last one first
        self._generator = ctranslate2.Generator(
            str(self._folder), compute_type="float32", inter_threads=replicas, intra_threads=cores() // replicas
        )
        self.startup_seconds = self._import_seconds + time.perf_counter() - started

    def clear_prefix_cache(self, workload: Workload) -> None:
        if self.settings["static_prompt"] and workload.warm_up:  # no call empties it
            self.prepare(workload)
            self._generate(workload.warm_up, shared=0)

    def run(self, workload: Workload) -> Output:
        return self._generate(workload, len(workload.shared_prefix) if self.settings["static_prompt"] else 0)

    def _generate(self, workload: Workload, shared: int) -> Output:
        prompts = [[self._vocabulary[token] for token in prompt] for prompt in workload.prompts]
        results = self._generator.generate_batch(
            [prompt[shared:] for prompt in prompts],
            static_prompt=prompts[0][:shared],
            max_batch_size=max(1, self.settings["batch_size"] // workload.n),
            max_length=max(1, workload.max_new_tokens),
            min_length=workload.max_new_tokens if workload.ignore_eos else 0,
            num_hypotheses=workload.n,
            sampling_topk=0 if workload.temperature else 1,
            sampling_temperature=workload.temperature or 1,
            include_prompt_in_result=False,
            return_end_token=True,
        )
        return Output([answer for result in results for answer in result.sequences_ids])
