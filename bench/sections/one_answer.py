"""One answer on the engine in process: how near it comes to the memory's bandwidth, and what its state adds."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
from transformers import AutoModelForCausalLM

from ..contenders.engine import InProcessEngine
from ..models import DEVICE, load_config
from ..plan import Inputs, Plan, Record

_COPIED_BYTES = 2**30 if DEVICE == "cuda" else 2**26


def measure(inputs: Inputs) -> Iterator[Record]:
    workload, bandwidth = inputs.workloads["single"], _bandwidth()
    with ExitStack() as cleanup:
        engine = InProcessEngine(inputs.plan, cleanup)
        tokens = workload.counted_tokens(engine.run(workload).answers)

        def timed(states: bool) -> float:
            engine.clear_prefix_cache(workload)
            return _seconds(lambda: engine.run(workload, states))

        pairs = [(timed(True), timed(False)) for _ in range(1 if inputs.plan.share < 1 else 5)]
    rate = tokens / statistics.median(with_state for with_state, _ in pairs)
    weight_bytes = _weights_read(inputs.plan) * getattr(torch, engine.precision).itemsize
    yield {
        "kind": "one-answer",
        "kernels": engine.facts.kernels,
        "parity": engine.facts.runner_reason,
        "tokens_per_second": rate,
        "weight_bytes": weight_bytes,
        "bytes_per_second": bandwidth,
        "bandwidth_share": rate * weight_bytes / bandwidth,
        "state_cost": statistics.median(with_state / without for with_state, without in pairs) - 1,
    }


def _bandwidth() -> float:
    """Bytes read and written each second by a copy."""
    source, target = torch.zeros(2, _COPIED_BYTES // 4, device=DEVICE)
    copies = 10
    best = min(_seconds(lambda: [target.copy_(source) for _ in range(copies)][-1][0].item()) for _ in range(3))
    return 2 * copies * _COPIED_BYTES / best


def _weights_read(plan: Plan) -> int:
    """For one token of a dense model: all but an embedding table that is not also the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(load_config(plan))
    table = model.get_input_embeddings().weight
    return model.num_parameters() - (0 if table is model.get_output_embeddings().weight else table.numel())


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
