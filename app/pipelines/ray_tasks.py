"""Shards as Ray tasks. Ray runs a task again when its worker dies, so the function must write nothing."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..core.errors import Unavailable, one_line
from ..core.ray_connection import TOKEN_CPU

RETRIES = 5
NICENESS = 10
_PASSED_ON = ("TOKENIZERS_PARALLELISM", "no_proxy")


def cluster_cores() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


class RayTasks:
    """The function is sent once, and unpickled once in each worker."""

    def __init__(self, function: Callable[[Any], Any], stay_here: bool) -> None:
        self._work = ray.put((function, {name: os.environ[name] for name in _PASSED_ON if name in os.environ}))
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        placement = {"num_cpus": 0, "scheduling_strategy": here} if stay_here else {}
        self._task = _run_shard.options(**placement)

    def submit(self, shard: Any) -> Callable[[], Any]:
        """Returns what waits for the result."""
        result = self._task.remote([self._work], shard)  # in a list, it arrives as a reference

        def wait() -> Any:
            try:
                return ray.get(result)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                raise Unavailable(f"Ray could not finish a shard: {one_line(error)}") from None

        return wait


@ray.remote(num_cpus=TOKEN_CPU, scheduling_strategy="SPREAD", max_retries=RETRIES)
def _run_shard(work: list[Any], shard: Any) -> Any:
    return _prepared(work[0])(shard)


@lru_cache(maxsize=1)
def _prepared(work: Any) -> Callable[[Any], Any]:
    function, environment = ray.get(work)
    os.environ.update(environment)
    os.nice(max(0, NICENESS - os.nice(0)))  # replicas come first
    return function
