"""llama.cpp's `llama-server`, with parallel slots."""

import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from ..machine import cores, has_bfloat16
from ..memory import peak_rss
from ..plan import CannotRun, Plan
from ..servers import run_server
from ..streams import Stream, read_stream, staggered
from ..workloads import Workload
from .base import Contender, Output


class LlamaCpp(Contender):
    defaults: ClassVar = {
        "slots": 64,
        "flash_attn": "on",
        "kv_unified": False,
        "kv_type": "f16",
        "ubatch": 512,
        "spec_type": "none",
        "prime": False,
    }
    by_workload: ClassVar = {
        "few-shot": {"slots": 32, "prime": True, "flash_attn": "off", "kv_type": "bf16" if has_bfloat16() else "f16"},
        "embed": {"slots": 1},
        "single": {"slots": 1, "spec_type": "ngram-simple"},
        "reasoning": {"slots": 8},
        "callers": {"slots": 32},
        "load": {"slots": 32},
    }
    streams = True

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        if not (plan.llama_server and plan.llama_gguf):
            raise CannotRun("needs --llama-server and --llama-gguf")
        printed = subprocess.run([plan.llama_server, "--version"], capture_output=True, text=True, check=True)
        self.version = f"llama.cpp {(printed.stdout + printed.stderr).partition('version: ')[2].splitlines()[0]}"
        self._running = cleanup.enter_context(ExitStack())

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        self._running.close()
        settings = self.settings
        settings["slots"] = max(workload.n, min(settings["slots"], len(workload.row_prompts)))
        slot_tokens = max(map(len, workload.prompts)) + workload.max_new_tokens + 32
        options = {
            "--model": self.plan.llama_gguf,
            "--threads": cores(),
            "--parallel": settings["slots"],
            "--ctx-size": settings["slots"] * max(slot_tokens, 512),
            "--flash-attn": settings["flash_attn"],
            "--cache-type-k": settings["kv_type"],
            "--cache-type-v": settings["kv_type"],
            "--ubatch-size": settings["ubatch"],
            "--spec-type": settings["spec_type"],
            "--cache-ram": 0,  # a second prompt cache, which no route empties
            "--slot-save-path": self._running.enter_context(tempfile.TemporaryDirectory()),  # allows erasing
        }
        command = [str(self.plan.llama_server), "--offline", "--kv-unified" if settings["kv_unified"] else "-no-kvu"]
        command += [str(part) for option in options.items() for part in option]
        self.server = self._running.enter_context(run_server(command))
        self.startup_seconds = self.server.startup_seconds
        weights = self.server.http.get("/props").json()["model_ftype"]
        self.precision = f"{weights.removeprefix('(guessed) ')} weights"

    def clear_prefix_cache(self, workload: Workload) -> None:
        for slot in range(self.settings["slots"]):
            self.server.post(f"/slots/{slot}?action=erase", {})

    def run(self, workload: Workload) -> Output:
        if workload.staggered:
            streams = staggered(partial(self.stream, workload), workload.prompts, len(workload.prompts))
            return Output([stream.tokens for stream in streams])
        if self.settings["prime"] and workload.shared_prefix:
            self._copy_to_slots(workload.shared_prefix, min(self.settings["slots"], len(workload.prompts)))
        body = self._sampling(workload) | {"prompt": workload.prompts, "n_cmpl": workload.n}
        results = self.server.post("/completion", body | {"return_tokens": True})
        return Output([result["tokens"] for result in (results if isinstance(results, list) else [results])])

    def stream(self, workload: Workload, prompt: list[int]) -> Stream:
        return read_stream(self.server, "/completion", self._sampling(workload) | {"prompt": prompt})

    def _sampling(self, workload: Workload) -> dict[str, Any]:
        chain = {"samplers": ["temperature"]} if workload.temperature else {"samplers": ["top_k"], "top_k": 1}
        length = {"n_predict": max(1, workload.max_new_tokens), "ignore_eos": workload.ignore_eos}
        return chain | length | {"temperature": workload.temperature}

    def _copy_to_slots(self, prefix: list[int], slots: int) -> None:
        """A slot reuses only its own cache, so each would compute the prefix again."""
        self.server.post("/completion", {"prompt": prefix, "n_predict": 1, "id_slot": 0})
        self.server.post("/slots/0?action=save", {"filename": "prefix"})
        for slot in range(1, slots):
            self.server.post(f"/slots/{slot}?action=restore", {"filename": "prefix"})

    def peak_rss(self) -> int:
        return peak_rss(self.server.pid)
