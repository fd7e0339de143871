"""A real `lasttoken-vllm serve` on the CPU, from the environment that scripts/setup-vllm makes."""

import os
import signal
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.contenders.vllm import ON_THE_CPU
from lasttoken.core.settings import Settings
from lasttoken.service import Service
from tests.support.servers import Server, free_port

_FLAGS = ("--dtype", "float32", "--kv-cache-memory-bytes", 2**28, "--max-num-seqs", 32)


class Vllm(Server):
    def __init__(self, model, flags, env):
        self._model, self._flags, self._env, self._port = model, flags, env, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self, model=None):
        command = [Path(os.environ["VLLM_VENV"]) / "bin" / "lasttoken-vllm", "serve", model or self._model]
        command += [*_FLAGS, *self._flags, "--port", self._port]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.process = subprocess.Popen(list(map(str, command)), env=env | ON_THE_CPU | self._env, process_group=0)
        self.wait_until_healthy(3600)

    def log(self):
        return "see the captured output"

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def metric(self, name):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=120).text)
        return sum(each.value for family in families for each in family.samples if each.name == f"vllm:{name}")


@contextmanager
def run_vllm(model, *flags, compiled=False, env=None):
    if not compiled:  # even an eager vLLM compiles small parts, in a step, and can pass its own time limit for one
        flags, env = (*flags, "--enforce-eager"), {"TORCH_COMPILE_DISABLE": "1"} | (env or {})
    vllm = Vllm(model, flags, env or {})
    try:
        vllm.start()
        yield vllm
    finally:
        vllm.kill()


def service_over(vllm, **settings):
    return closing(Service(Settings(vllm_url=vllm.url, **settings)))
