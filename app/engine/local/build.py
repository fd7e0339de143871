"""From a loaded model to a running engine."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.system import resume_collections, return_free_memory
from ...model.text import TextCodec
from .engine import LocalEngine
from .loop import Loop
from .remembered import Stored, recall, remember
from .runners.base import Choice
from .scheduling.memory import Memory
from .scheduling.scheduler import Scheduler
from .sizing import store_sizes
from .speculation import Speculation

# So many tokens take the compiled kernels as long to compute as 16-bit weights take to read.
_FIXED_COST = {"bfloat16": 12, "float32": 5}
_LEAN_SCORED_TOKENS = 256  # it keeps a step's logits in one array; the other runners give them in slices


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


def build_engine(
    load_model: Callable[[], Any],
    options: EngineOptions,
    codec: Callable[[], TextCodec] | None = None,
    stored: Stored | None = None,
) -> LocalEngine:
    """`load_model` returns a fresh transformers model, and is called again if a runner has to be given up.

    `codec` may wait for a tokenizer that is loading meanwhile.
    """
    # On a thread that then ends. OpenMP keeps a pool for each living thread that has used it, and with
    # more pooled threads than cores it puts workers to sleep between calls instead of letting them spin.
    built: Future[LocalEngine] = Future()

    def build() -> None:
        try:
            built.set_result(_build(load_model, options, codec, stored))
        except BaseException as error:
            built.set_exception(error)

    threading.Thread(target=build, name="lasttoken-load", daemon=True).start()
    return built.result()


@torch.inference_mode()
def _build(
    load_model: Callable[[], Any], options: EngineOptions, codec: Callable[[], TextCodec] | None, stored: Stored | None
) -> LocalEngine:
    choice = stored and recall(stored)
    decode = codec().decode_known if codec else None  # two threads must not import transformers' parts at once
    choice = choice or _choose(load_model, options, stored)
    facts, rows, packed = choice.facts, options.max_batch_rows, choice.facts.runner == "packed"
    return_free_memory()
    max_tokens = options.max_batch_tokens or (512 if facts.device == "cpu" else 4096)
    blocks, slots = store_sizes(choice.token_bytes, choice.state_bytes, facts.context, rows, options.kv_cache_mb)
    choice.runner.allocate(choice.spec, blocks, slots)
    max_scored = _LEAN_SCORED_TOKENS if facts.kernels == "lean" else None
    scheduler = Scheduler(max_tokens, rows, Memory(blocks, slots, paged=packed), max_scored)
    context = min(facts.context, scheduler.capacity_tokens) if packed else facts.context
    speculation = _speculation(choice, scheduler.memory, options.quantize == "int8") if options.speculate else None
    loop = Loop(scheduler, choice.runner, decode, speculation)
    return LocalEngine(loop, replace(facts, context=context, max_batch_tokens=max_tokens))


def _choose(load_model: Callable[[], Any], options: EngineOptions, stored: Stored | None) -> Choice:
    from .runners.choice import RunnerOptions, choose_runner  # transformers' models take seconds to import

    resume_collections()
    graph_rows = options.max_batch_rows if options.cuda_graphs else 0
    asked = RunnerOptions(options.runner, options.kernels, options.quantize == "int8", graph_rows)
    choice = choose_runner(load_model, replace(asked, stored=stored.tensors) if stored else asked)
    if stored and choice.from_checkpoint:
        remember(choice, stored.notes)
    return choice


def _speculation(choice: Choice, memory: Memory, int8: bool) -> Speculation | None:
    """A recurrent state cannot take a wrong guess back, and with experts each guess has other weights to read."""
    if choice.facts.kernels not in ("lean", "compiled") or memory.slots.size or choice.has_experts:
        return None
    return Speculation(memory, math.ceil(_FIXED_COST[choice.facts.dtype] / (2 if int8 else 1)))
