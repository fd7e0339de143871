"""lasttoken as a user meets it: `lasttoken serve` at its defaults, and text posted to `/predict`."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from prometheus_client.parser import text_string_to_metric_families

from ..memory import peak_rss
from ..plan import CannotRun, Plan
from ..servers import Server, lasttoken_server
from ..streams import staggered, stream_predict
from ..workloads import Workload
from .base import Contender, Output


class Served(Contender):
    flags: ClassVar[tuple[str, ...]] = ()
    streams = True

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self._server = self._start()
        info = self._server.http.get("/info").json()
        self.precision = info["dtype"]
        self.version = f"lasttoken {info['version']}, {info['runner']} runner, {info['kernels']} kernels"
        self.startup_seconds = self._server.startup_seconds

    def _start(self, **variables: str) -> Server:
        flags = ["--model", self.plan.model, *self.flags, *(["--dtype", "float32"] if self.plan.avx2 else [])]
        if self.plan.overrides.get("speculate") is False:
            variables["LASTTOKEN_SPECULATE"] = "false"  # a release that has no such flag ignores the variable
        return self.cleanup.enter_context(lasttoken_server(*flags, **variables))

    def clear_prefix_cache(self, workload: Workload) -> None:
        self._server.clear_prefix_cache()
        self._counted = self._rows_and_steps()

    def run(self, workload: Workload) -> Output:
        if workload.staggered:
            ask = partial(stream_predict, self._server, max_new_tokens=workload.max_new_tokens)
            return Output([stream.tokens for stream in staggered(ask, workload.prompts, len(workload.prompts))])
        reply = self._server.post("/predict", predict_body(workload))
        if reply["prompt_token_ids"] != workload.row_prompts:
            raise RuntimeError("The server read other token ids than the other contenders are given")
        return Output([[] for _ in workload.prompts] if workload.embeds else reply["token_ids"], reply["hidden"])

    def peak_rss(self) -> int:
        return peak_rss(self._server.pid)

    def rows_per_step(self) -> float | None:
        rows, steps = (now - before for now, before in zip(self._rows_and_steps(), self._counted, strict=True))
        return rows / steps if steps else None

    def _rows_and_steps(self) -> tuple[float, float]:
        families = text_string_to_metric_families(self._server.http.get("/metrics").text)
        totals = {family.name: family.samples[0].value for family in families if family.samples}
        return totals.get("lasttoken_batch_rows", 0), totals.get("lasttoken_steps", 0)


class ServedFloat32(Served):
    flags = ("--dtype", "float32")


class ServedWithoutSpeculation(Served):
    flags = ("--no-speculate",)


class ServedInt8(Served):
    flags = ("--quantize", "int8")

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self.precision = "int8"


class Released(Served):
    """Another checkout's code, with this environment's libraries."""

    def _start(self, **variables: str) -> Server:
        if not (self.plan.released and (self.plan.released / "app").is_dir()):
            raise CannotRun("needs --released, a checkout of lasttoken")
        path = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        (Path(path) / "lasttoken").symlink_to(self.plan.released / "app")
        return super()._start(PYTHONPATH=path, **variables)


def predict_body(workload: Workload) -> dict[str, Any]:
    parameters: dict[str, Any] = {"mode": "embed"}
    if not workload.embeds:
        parameters = {"max_new_tokens": workload.max_new_tokens, "n": workload.n, "temperature": workload.temperature}
        parameters |= {"seed": 0, "chat": None if workload.chat else False}
        parameters |= {"ignore_eos": True} if workload.ignore_eos else {}
    return {"inputs": workload.texts, "parameters": parameters | {"return_token_ids": True}}
