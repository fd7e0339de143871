"""From a loaded model to a running engine."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import LoadFailed
from ...model.hardware import free_bytes
from ...model.text import TextCodec
from ..protocol import EngineFacts
from .engine import LocalEngine
from .loop import Loop
from .runners.choice import PackedChoice, choose_runner
from .runners.forward import Forward
from .scheduling.blocks import BLOCK_TOKENS, blocks_for
from .scheduling.cohorts import CohortScheduler
from .scheduling.packed import PackedScheduler
from .scheduling.scheduler import Scheduler

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2**16  # for models with no positions of their own
_CPU_STORE_BYTES = 2**30
_MOST_TOKENS = 2**23


@dataclass(frozen=True)
class EngineOptions:
    runner: str = "auto"
    compiled: bool = True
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
    forward = Forward(load_model())
    config = forward.model.config.get_text_config(decoder=True)
    context = next(filter(None, (getattr(config, name, None) for name in _CONTEXT_FIELDS)), _UNSTATED_CONTEXT)
    devices = sorted({str(parameter.device) for parameter in forward.model.parameters()})
    dtype = forward.model.dtype
    max_tokens = options.max_batch_tokens or (512 if devices == ["cpu"] else 4096)

    choice = choose_runner(forward, load_model, options.runner, options.compiled)
    scheduler: Scheduler
    if isinstance(choice, PackedChoice):
        blocks = _store_blocks(choice.runner.block_bytes, context, options)
        choice.runner.resize(blocks)
        scheduler = PackedScheduler(max_tokens, options.max_batch_rows, blocks)
    else:
        # The model's cache is its own, so admission goes by an estimate, and no length is refused for it.
        heads = getattr(config, "num_attention_heads", 1)
        layer_bytes = 2 * dtype.itemsize * forward.width * (getattr(config, "num_key_value_heads", 0) or heads) // heads
        block_bytes = BLOCK_TOKENS * forward.depth * layer_bytes // len(devices)
        tokens = BLOCK_TOKENS * _store_blocks(dict.fromkeys(devices, block_bytes), context, options)
        scheduler = CohortScheduler(max_tokens, options.max_batch_rows, tokens, choice.spread, choice.cohort_rows)

    packed = isinstance(choice, PackedChoice)
    facts = EngineFacts(
        device=",".join(devices),
        dtype=str(dtype).removeprefix("torch."),
        runner="packed" if packed else "stock",
        runner_reason=choice.reason,
        kernels=choice.kernels if isinstance(choice, PackedChoice) else "torch",
        depth=forward.depth,
        width=forward.width,
        has_final_norm=forward.final_norm is not None,
        context=min(context, scheduler.capacity_tokens) if packed else context,
        max_batch_tokens=max_tokens,
    )
    return LocalEngine(Loop(scheduler, choice.runner, codec.decode_known if codec else None), facts)


def _store_blocks(block_bytes: dict[str, int], context: int, options: EngineOptions) -> int:
    """A GPU gives most of its free memory. A CPU is shared, and gives 1 GiB or one whole context."""
    fitting = min(free_bytes(device) // size for device, size in block_bytes.items())
    if options.kv_cache_mb:
        blocks = options.kv_cache_mb * 2**20 // sum(block_bytes.values())
    elif "cpu" in block_bytes:
        blocks = min(max(_CPU_STORE_BYTES // block_bytes["cpu"], blocks_for(context)), fitting // 2)
    else:
        blocks = fitting * 4 // 5
    if not 1 <= blocks <= fitting:
        block_mb = sum(block_bytes.values()) / 2**20
        raise LoadFailed(
            f"The KV store does not fit: kv_cache_mb must lie between {block_mb:.1f} and {fitting * block_mb:.0f} here"
        )
    return min(blocks, options.max_batch_rows * blocks_for(context), blocks_for(_MOST_TOKENS))
