"""The routes. vLLM's own leave states out of their streams."""

from typing import Any

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask

from . import NAME, ROUTES
from .description import current_load, describe
from .generation import Generation, Readings
from .schemas import Body, Pruning, Shape, row_name


class Endpoint:
    name = NAME
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.get(f"{ROUTES}/model")(self.model)
        app.get(f"{ROUTES}/status")(self.status)
        app.post(f"{ROUTES}/weights")(self.weights)
        app.post(f"{ROUTES}/generate")(self.generate)
        app.post(f"{ROUTES}/prune")(self.prune)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._engine = engine_client
        self._description = await describe(engine_client)
        self._readings = Readings(engine_client)

    def model(self) -> JSONResponse:
        return JSONResponse(self._description)

    async def status(self) -> JSONResponse:
        if self._engine.errored:
            raise HTTPException(503, "its engine has died")
        load = current_load(self._engine.vllm_config)
        return JSONResponse({"instance": self._description.get("instance"), "load": load})

    async def weights(self, body: Shape) -> str:
        self._check_instance(body.instance)
        return (await self._engine.collective_rpc("lasttoken_weights", args=(body.shape,)))[0]

    async def generate(self, body: Body) -> StreamingResponse:
        self._check_instance(body.instance)
        lines = Generation(self._engine, self._readings, self._description["layers"], body).lines()

        async def abort_the_rest() -> None:
            await lines.aclose()

        return StreamingResponse(lines, media_type="application/x-ndjson", background=BackgroundTask(abort_the_rest))

    async def prune(self, body: Pruning) -> None:
        await self._engine.collective_rpc("lasttoken_prune", args=([row_name(body.name, row) for row in body.rows],))

    def _check_instance(self, instance: str) -> None:
        if instance != self._description.get("instance"):
            raise HTTPException(503, "it has restarted, and has yet to be checked")
