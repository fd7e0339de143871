"""OpenVINO GenAI's continuous batching pipeline."""

import ctypes
import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np

from ..machine import cores, has_avx512, has_bfloat16
from ..plan import CannotRun, Plan
from ..workloads import Workload
from .base import Contender, Output, process_age

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # read on import

import openvino
import openvino_genai

_BLOCK_TOKENS = 32


def hide_avx512() -> None:
    """Its float32 products ask the CPU itself what it has, whatever its switches say."""
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_avx512.c"), f"{folder}/hide.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        if ctypes.CDLL(library).hide_avx512():
            raise CannotRun("cannot be held to AVX2 here: the CPU or the kernel cannot trap CPUID")


class OpenVino(Contender):
    defaults: ClassVar = {
        "arithmetic": "bf16" if has_bfloat16() else "f32",
        "kv_type": "bf16" if has_bfloat16() else "f16",  # its default is 8 bits
        "max_num_batched_tokens": 256,
        "cache_gb": 1,
        "prefix_caching": False,
        "lookup_tokens": 0,
    }
    by_workload: ClassVar = {
        "few-shot": {"prefix_caching": True},
        "embed": {"max_num_batched_tokens": 1024},
        "single": {"lookup_tokens": 4},
    }

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        if not plan.openvino_model:
            raise CannotRun("needs --openvino-model")
        if plan.avx2 and has_avx512():
            hide_avx512()
        self.version = f"OpenVINO GenAI {openvino_genai.__version__.partition('-')[0]}"
        self._pipeline: Any = None
        self.startup_seconds = process_age()

    def prepare(self, workload: Workload) -> None:
        before, started = self.settings, time.perf_counter()
        super().prepare(workload)
        if self.settings != before:
            self._load()
        if not before:
            self.startup_seconds += time.perf_counter() - started
        self.precision = f"{self.settings['arithmetic']} arithmetic"

    def _load(self) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = self.settings["cache_gb"]
        scheduler.enable_prefix_caching = self.settings["prefix_caching"]
        scheduler.max_num_batched_tokens = self.settings["max_num_batched_tokens"]
        properties = {
            "INFERENCE_NUM_THREADS": cores(),
            "INFERENCE_PRECISION_HINT": self.settings["arithmetic"],
            "KV_CACHE_PRECISION": self.settings["kv_type"],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        if self.settings["lookup_tokens"]:
            properties["prompt_lookup"] = True
        self._pipeline = None  # frees the last one first
        path = str(self.plan.openvino_model)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def clear_prefix_cache(self, workload: Workload) -> None:
        if self.settings["prefix_caching"] and workload.warm_up:  # no call empties it
            self._load()
            self.run(workload.warm_up)

    def run(self, workload: Workload) -> Output:
        # Prompts of one call do not share. Whole blocks only: rows that share a part of one get other answers.
        whole = len(workload.shared_prefix) // _BLOCK_TOKENS * _BLOCK_TOKENS
        if self.settings["prefix_caching"] and whole:
            self._generate([workload.shared_prefix[:whole]], max_new_tokens=1)
        options: dict[str, Any] = {"max_new_tokens": max(1, workload.max_new_tokens)}
        options["ignore_eos"] = workload.ignore_eos
        if workload.temperature:
            options |= {"do_sample": True, "temperature": workload.temperature, "num_return_sequences": workload.n}
        return Output(self._generate(workload.prompts, **options))

    def _generate(self, prompts: list[list[int]], **options: Any) -> list[list[int]]:
        if self.settings["lookup_tokens"]:
            options |= {"num_assistant_tokens": self.settings["lookup_tokens"], "max_ngram_size": 3}
        end = self._pipeline.get_tokenizer().get_eos_token_id()
        config = openvino_genai.GenerationConfig(
            stop_token_ids=set() if options.get("ignore_eos") else {end}, **options
        )
        tensors = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        results = self._pipeline.generate(tensors, [config] * len(prompts))
        return [answer for result in results for answer in result.m_generation_ids]
