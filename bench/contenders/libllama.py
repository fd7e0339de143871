"""llama.cpp's library in this process, through llama-cpp-python's plain bindings: all rows decode in one batch.

It saves the cost of `llama-server`'s HTTP and slots, and lacks its speculation.
"""

import logging
from contextlib import ExitStack
from ctypes import create_string_buffer
from dataclasses import replace
from typing import Any, ClassVar

import llama_cpp as llama

from ..machine import cores
from ..plan import CannotRun, Plan
from ..workloads import Workload
from .base import Contender, Output, process_age

Chunks = dict[int, list[int]]  # the next tokens of each row


class Libllama(Contender):
    defaults: ClassVar = {"flash_attn": "on", "kv_unified": False, "ubatch": 512}
    by_workload: ClassVar = {"few-shot": {"flash_attn": "off"}}

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        if not plan.llama_gguf:
            raise CannotRun("needs the model as a GGUF file")
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(bytes(plan.llama_gguf), llama.llama_model_default_params())
        if not self._model:
            raise CannotRun(f"llama.cpp cannot load {plan.llama_gguf}")
        self._vocabulary = llama.llama_model_get_vocab(self._model)
        description = create_string_buffer(128)
        llama.llama_model_desc(self._model, description, len(description))
        self.precision = f"{description.value.decode().split()[-1]} weights"
        self.version = f"llama.cpp from llama-cpp-python {llama.__version__}"
        self.startup_seconds = process_age()
        self._prepared = cleanup.enter_context(ExitStack())

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        self._prepared.close()
        both = (workload, workload.warm_up or workload)
        rows = 1 if workload.embeds else max(len(each.row_prompts) for each in both)
        longest = max(len(prompt) for each in both for prompt in each.prompts)
        options = llama.llama_context_default_params()
        options.n_seq_max, options.n_batch, options.n_ubatch = rows, rows * longest, self.settings["ubatch"]
        options.n_ctx = rows * ((longest + workload.max_new_tokens) // 256 + 1) * 256  # a row's cache has such steps
        options.n_threads = options.n_threads_batch = cores()
        options.flash_attn_type = int(self.settings["flash_attn"] == "on")
        options.kv_unified = self.settings["kv_unified"]
        self._context = llama.llama_init_from_model(self._model, options)
        self._prepared.callback(llama.llama_free, self._context)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._prepared.callback(llama.llama_batch_free, self._batch)
        self._sampler = _sampler(workload.temperature)
        self._prepared.callback(llama.llama_sampler_free, self._sampler)

    def run(self, workload: Workload) -> Output:
        if workload.embeds:  # prompts are read fastest one by one
            return Output([self._generate(replace(workload, prompts=[prompt]))[0] for prompt in workload.prompts])
        return Output(self._generate(workload))

    def _generate(self, workload: Workload) -> list[list[int]]:
        llama.llama_memory_clear(self._memory, False)
        answers: list[list[int]] = [[] for _ in workload.row_prompts]
        prompts = {index * workload.n: prompt for index, prompt in enumerate(workload.prompts)}
        if prefix := workload.shared_prefix:
            self._decode({0: prefix})
            for row in list(prompts)[1:]:
                llama.llama_memory_seq_cp(self._memory, 0, row, -1, -1)
        logits = self._decode({row: prompt[len(prefix) :] for row, prompt in prompts.items()})
        for row in range(len(answers)):
            if (first := row - row % workload.n) != row:
                llama.llama_memory_seq_cp(self._memory, first, row, -1, -1)
                logits[row] = logits[first]
        while logits:
            running = {}
            for row in sorted(logits):
                answers[row].append(token := llama.llama_sampler_sample(self._sampler, self._context, logits[row]))
                ended = not workload.ignore_eos and token == llama.llama_vocab_eos(self._vocabulary)
                if not ended and len(answers[row]) < workload.max_new_tokens:
                    running[row] = [token]
            logits = self._decode(running) if running else {}
        return answers

    def _decode(self, chunks: Chunks) -> dict[int, int]:
        """Returns each row's place among the logits."""
        batch, at, places = self._batch, 0, {}
        for row, tokens in chunks.items():
            for position, token in enumerate(tokens, llama.llama_memory_seq_pos_max(self._memory, row) + 1):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, False
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                at += 1
            batch.logits[at - 1], places[row] = True, at - 1
        batch.n_tokens = at
        if code := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        return places


class LibllamaQ8(Libllama):
    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(replace(plan, llama_gguf=plan.llama_q8_gguf), cleanup)


def _sampler(temperature: float) -> Any:
    if not temperature:
        return llama.llama_sampler_init_greedy()
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_temp(temperature))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(0))
    return chain
