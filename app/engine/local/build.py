"""From a loaded model to a running engine."""

import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from ...model.spec import context_length
from ...model.text import TextCodec
from ..protocol import BEFORE_NORM, EngineFacts
from .engine import LocalEngine
from .loop import Loop
from .runners.choice import Asked, Choice, choose_runner
from .scheduling.memory import Memory
from .scheduling.scheduler import Scheduler
from .sizing import store_sizes
from .speculation import Speculation

# So many tokens take the compiled kernels as long to compute as 16-bit weights take to read.
_FIXED_COST = {torch.bfloat16: 12, torch.float32: 5}


@dataclass(frozen=True)
class EngineOptions:
    runner: str = "auto"
    kernels: str = "auto"
    quantize: str | None = None
    cuda_graphs: bool = True
    speculate: bool = True
    kv_cache_mb: int | None = None
    max_batch_tokens: int | None = None
    max_batch_rows: int = 128


def build_engine(load_model: Callable[[], Any], options: EngineOptions, codec: TextCodec | None = None) -> LocalEngine:
    """`load_model` returns a fresh transformers model, and is called again if a runner has to be given up."""
    # On a thread that then ends. OpenMP keeps a pool for each living thread that has used it, and with
    # more pooled threads than cores it puts workers to sleep between calls instead of letting them spin.
    built: Future[LocalEngine] = Future()

    def build() -> None:
        try:
            built.set_result(_build(load_model, options, codec))
        except BaseException as error:
            built.set_exception(error)

    threading.Thread(target=build, name="lasttoken-load", daemon=True).start()
    return built.result()


@torch.inference_mode()
def _build(load_model: Callable[[], Any], options: EngineOptions, codec: TextCodec | None = None) -> LocalEngine:
    rows = options.max_batch_rows
    asked = Asked(options.runner, options.kernels, options.quantize == "int8", rows if options.cuda_graphs else 0)
    choice = choose_runner(load_model, asked)
    forward = choice.forward
    context = context_length(forward.config)
    max_tokens = options.max_batch_tokens or (512 if forward.devices == ["cpu"] else 4096)
    blocks, slots = store_sizes(choice.token_bytes, choice.state_bytes, context, rows, options.kv_cache_mb)
    choice.runner.allocate(choice.spec, blocks, slots)
    scheduler = Scheduler(max_tokens, rows, Memory(blocks, slots, paged=choice.packed))
    readable = {*forward.layers, forward.depth, BEFORE_NORM}
    facts = EngineFacts(
        device=",".join(forward.devices),
        dtype=str(forward.dtype).removeprefix("torch."),
        runner="packed" if choice.packed else "stock",
        runner_reason=choice.reason,
        kernels=choice.kernels,
        depth=forward.depth,
        width=forward.width,
        has_final_norm=forward.final_norm is not None,
        context=min(context, scheduler.capacity_tokens) if choice.packed else context,
        max_batch_tokens=max_tokens,
        layers=None if len(forward.layers) > forward.depth else frozenset(readable),
    )
    speculation = _speculation(choice, scheduler.memory, asked.int8) if options.speculate else None
    return LocalEngine(Loop(scheduler, choice.runner, codec.decode_known if codec else None, speculation), facts)


def _speculation(choice: Choice, memory: Memory, int8: bool) -> Speculation | None:
    """A recurrent state cannot take a wrong guess back, and with experts each guess has other weights to read."""
    experts = any(re.search("Expert|Mo[eE]", type(module).__name__) for module in choice.forward.called)
    if choice.kernels not in ("lean", "compiled") or memory.slots.size or experts:
        return None
    return Speculation(memory, math.ceil(_FIXED_COST[choice.forward.dtype] / (2 if int8 else 1)))
