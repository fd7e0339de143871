"""lasttoken as a user meets it: `lasttoken serve` at its defaults, and text posted to `/predict`."""

from contextlib import ExitStack
from typing import Any, ClassVar

from ..memory import peak_rss
from ..plan import Plan
from ..servers import Server, lasttoken_server
from ..workloads import Workload
from .base import Contender, Output


class Served(Contender):
    flags: ClassVar[tuple[str, ...]] = ()

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self._server = self._start()
        info = self._server.http.get("/info").json()
        self.precision = info["dtype"]
        self.version = f"lasttoken {info['version']}, {info['runner']} runner, {info['kernels']} kernels"
        self.startup_seconds = self._server.startup_seconds

    def _start(self) -> Server:
        flags = ("--model", self.plan.model, *self.flags)
        with lasttoken_server(*flags):  # the first start ever compiles kernels; the warm one is reported
            pass
        return self.cleanup.enter_context(lasttoken_server(*flags))

    def clear_prefix_cache(self, workload: Workload) -> None:
        self._server.clear_prefix_cache()

    def run(self, workload: Workload) -> Output:
        reply = self._server.post("/predict", predict_body(workload))
        if reply["prompt_token_ids"] != workload.row_prompts:
            raise RuntimeError("The server read other token ids than the other contenders are given")
        return Output([[] for _ in workload.prompts] if workload.embeds else reply["token_ids"], reply["hidden"])

    def peak_rss(self) -> int:
        return peak_rss(self._server.pid)


class ServedFloat32(Served):
    flags = ("--dtype", "float32")


def predict_body(workload: Workload) -> dict[str, Any]:
    parameters: dict[str, Any] = {"mode": "embed"}
    if not workload.embeds:
        parameters = {"max_new_tokens": workload.max_new_tokens, "n": workload.n, "temperature": workload.temperature}
        parameters |= {"seed": 0, "chat": None if workload.chat else False}
    return {"inputs": workload.texts, "parameters": parameters | {"return_token_ids": True}}
