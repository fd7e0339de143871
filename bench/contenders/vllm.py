"""vLLM's own server with no plugin, and lasttoken in front of the same vLLM."""

import os
import uuid
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

from lasttoken.model.hardware import fastest_cpu_dtype

from ..machine import cores
from ..memory import peak_rss
from ..plan import CannotRun, Plan
from ..servers import Server, lasttoken_server, run_server
from ..workloads import Workload
from .base import Contender, Output
from .served import Served

ON_THE_CPU = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one rank then runs in the engine's own process
}


def _flags(plan: Plan) -> str:
    on_the_cpu = f"--dtype {str(fastest_cpu_dtype()).removeprefix('torch.')} --kv-cache-memory-bytes 2000000000"
    return plan.overrides.get("vllm_flags", f"{on_the_cpu} --enforce-eager")


def _start(program: str, plan: Plan, cleanup: ExitStack) -> Server:
    if not plan.vllm_venv:
        raise CannotRun("needs --vllm-venv")
    flags = ["--generation-config", "vllm", *_flags(plan).split()]
    env = ON_THE_CPU | {"OMP_NUM_THREADS": str(cores())} | dict(os.environ)
    return cleanup.enter_context(run_server([str(plan.vllm_venv / "bin" / program), "serve", plan.model, *flags], env))


class Vllm(Contender):
    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self._server = _start("vllm", plan, cleanup)
        self.startup_seconds = self._server.startup_seconds
        self.version = f"vLLM {self._server.http.get('/version').json()['version']}"
        flags = _flags(plan).split()
        self.precision = dict(pairwise(flags)).get("--dtype", "the checkpoint's")
        self._salt = uuid.uuid4().hex

    def clear_prefix_cache(self, workload: Workload) -> None:
        self._salt = uuid.uuid4().hex

    def run(self, workload: Workload) -> Output:
        body = {"prompt": workload.prompts, "n": workload.n, "temperature": workload.temperature, "seed": 0}
        body |= {"max_tokens": max(1, workload.max_new_tokens), "return_token_ids": True, "cache_salt": self._salt}
        body |= {"ignore_eos": workload.ignore_eos}
        return Output([choice["token_ids"] for choice in self._server.post("/v1/completions", body)["choices"]])

    def peak_rss(self) -> int:
        return peak_rss(self._server.pid)


class ServedOnVllm(Served):
    def _start(self, **variables: str) -> Server:
        self._vllm = _start("lasttoken-vllm", self.plan, self.cleanup)
        server = self.cleanup.enter_context(lasttoken_server("--vllm-url", self._vllm.url, **variables))
        return replace(server, startup_seconds=server.startup_seconds + self._vllm.startup_seconds)

    def peak_rss(self) -> int:
        return super().peak_rss() + peak_rss(self._vllm.pid)
