"""All replicas, as one Ray Serve application that stands in for a `Service`."""

import logging
import re
import socket
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentResponseGenerator

from ...core.errors import InvalidInput, LoadFailed, NotFound, Unavailable
from ...core.ray_connection import TOKEN_CPU
from ...core.settings import Settings
from ...review.recorder import Recorder
from ...verifier.versions import check_name
from .placement import place
from .replica import Replica

logger = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
_ASK_SECONDS = 10
_NO_CAP = 10**6  # Ray's default of 5 would cap the batch; max_queue is kept before a request gets here
_MOST_PER_NODE = 100  # Ray takes no more
_QUIET_LOGS = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def losing_replicas() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        raise Unavailable(f"A replica was lost ({type(error).__name__}); send the request again") from None


class Deployment:
    def __init__(self, settings: Settings) -> None:
        """Returns once every replica has loaded the model."""
        placement = place(settings, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        # The same after a crash, so that the next start replaces the replicas that were left behind.
        identity = f"{socket.gethostname()} {settings.port} {settings.data_dir.resolve()}"
        self._name = f"lasttoken-{zlib.crc32(identity.encode(errors='replace')):08x}"
        self._closed = threading.Event()
        self.alive = True
        self.settings = settings
        replicas = serve.deployment(
            Replica,
            num_replicas=placement.replicas,
            max_replicas_per_node=min(placement.per_node, _MOST_PER_NODE),
            ray_actor_options={"num_cpus": TOKEN_CPU, "num_gpus": placement.gpus},
            max_ongoing_requests=_NO_CAP,
            max_constructor_retry_count=1,
            health_check_period_s=CHECK_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=CHECK_SECONDS,  # the drain is over by then
            logging_config=_QUIET_LOGS,
        ).bind(_for_replicas(settings, placement.gpus), placement)

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        before = serve.status()
        self._started_serve = not (before.applications or before.proxies)
        try:
            serve.start(proxy_location="Disabled", logging_config=_QUIET_LOGS)
            # With no route, a proxy of another application cannot open the replicas to callers with no key.
            self._handle = serve.run(replicas, name=self._name, route_prefix=None)
        except BaseException as error:
            self._stop_replicas()
            if isinstance(error, RuntimeError):
                raise LoadFailed(_cause(str(error))) from None
            raise
        keep = settings.record or settings.record_plain
        self.recorder = Recorder(settings.data_dir, keep, settings.record_mb, settings.record_days)
        self._streams = self._handle.options(stream=True)
        threading.Thread(target=self._watch, args=(placement.replicas,), name="replicas", daemon=True).start()

    def answer(self, path: str, body: bytes, user_agent: str) -> DeploymentResponseGenerator:
        return self._streams.answer.remote(path, body, user_agent)

    def info(self) -> dict[str, Any]:
        described = self.ask_each("describe")
        return described[0][0] | {"replicas": sorted((own for _, own in described), key=lambda own: own["replica"])}

    def tokenizer_info(self) -> dict[str, Any]:
        return self.ask_each("tokenizer_info")[0]

    def verifiers(self) -> list[dict[str, Any]]:
        return self.ask_each("verifiers")[0]

    def verifier(self, name: str) -> dict[str, Any]:
        described = {each["name"]: each for each in self.verifiers()}
        if check_name(name) not in described:
            raise NotFound(f"No verifier is named {name}; there are: {', '.join(described) or 'none'}")
        if "error" in described[name]:
            raise InvalidInput(described[name]["error"])
        return described[name]

    def clear_prefix_cache(self) -> None:
        self.ask_each("clear_prefix_cache")

    def ask_each(self, method: str) -> list[Any]:
        """The results of the replicas that answer."""
        with losing_replicas(), suppress(TimeoutError):
            results = self._handle.broadcast(method).results(timeout_s=_ASK_SECONDS, return_exceptions=True)
            if answers := [result for result in results if not isinstance(result, Exception)]:
                return answers
        raise Unavailable("No replica answers")

    def close(self) -> None:
        with suppress(Unavailable):
            for record in chain.from_iterable(self.ask_each("records") if self.alive else ()):
                self.recorder.add(record)
        self.recorder.close()
        self._stop_replicas()

    def _stop_replicas(self) -> None:
        self._closed.set()
        self.alive = False
        with suppress(RayError, RayServeException, TimeoutError):
            serve.delete(self._name)
            if self._started_serve and not serve.status().applications:
                serve.shutdown()

    def _watch(self, wanted: int) -> None:
        before = wanted
        while not self._closed.wait(CHECK_SECONDS):
            with suppress(RayError, RayServeException):  # replicas go on serving while their controller restarts
                application = serve.status().applications.get(self._name)
                deployments = application.deployments.values() if application else []
                running = sum(deployment.replica_states.get("RUNNING", 0) for deployment in deployments)
                if running != before and not self._closed.is_set():
                    logger.warning("%d of %d replicas are running", running, wanted)
                    before, self.alive = running, running > 0


def _for_replicas(settings: Settings, gpus: int) -> Settings:
    """A replica has another working directory, and is sent no key."""
    folder = Path(settings.model)
    return settings.model_copy(
        update={
            "model": str(folder.absolute()) if folder.is_dir() and not folder.is_absolute() else settings.model,
            "data_dir": settings.data_dir.resolve(),
            "device": "cpu" if settings.device == "auto" and not gpus else settings.device,
            "api_key": None,
            "admin_key": None,
        }
    )


def _cause(report: str) -> str:
    """Ray Serve reports a failed start as text, with a traceback in it."""
    ours = re.findall(r"errors\.LoadFailed: (.*)", report)
    return ours[-1] if ours else f"The replicas did not start: {report.strip()}"
