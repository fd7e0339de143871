"""Picks the fastest runner that the model's layers allow and the parity check confirms."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from ....errors import LoadFailed, one_line
from ....model.hardware import cpu_has
from ..scheduling.cohorts import CohortScheduler
from ..scheduling.packed import PackedScheduler
from .base import PagedRunner
from .forward import Forward
from .packed import PackedRunner
from .parity import PROBE_BLOCKS, PROBE_STEP_TOKENS, Parity
from .stock import StockRunner

logger = logging.getLogger(__name__)
_PROBE_ROWS = 8
_ANY_ROWS = 2**30


@dataclass
class PackedChoice:
    runner: PagedRunner
    kernels: str
    reason: str


@dataclass
class StockChoice:
    runner: StockRunner
    spread: float
    cohort_rows: int
    reason: str


def choose_runner(
    forward: Forward, reload: Callable[[], Any], asked: str, compiled: bool
) -> PackedChoice | StockChoice:
    """A packed runner rebuilds the model in place, so after one fails the model is loaded again."""
    config = forward.model.config.get_text_config(decoder=True)
    parity = Parity(forward, forward.model.get_input_embeddings().num_embeddings)
    obstacle = "it was asked for" if asked == "stock" else _obstacle(forward.model, config)
    if obstacle is None:
        windows = [layer.get("sliding_window") for layer in get_layer_types_and_kwargs(config)[1]]
        for kernels, build in list(_packed_builders(forward.model, compiled)):
            try:
                runner = build(forward, windows)
                runner.resize(PROBE_BLOCKS)
                error = parity.check(PackedScheduler(PROBE_STEP_TOKENS, _PROBE_ROWS, PROBE_BLOCKS), runner)
                reason = f"its layers are full or sliding attention; parity error {error:.1e} of {parity.tolerance:.1e}"
                return PackedChoice(runner, kernels, reason)
            except Exception as failure:
                obstacle = f"the packed runner with {kernels} kernels was refused: {one_line(failure)}"
            logger.warning("Falling back, since %s", obstacle)
            runner = forward.model = forward.final_norm = None  # type: ignore[assignment]
            forward.use(reload())
    if asked == "packed":
        raise LoadFailed(f"The packed runner cannot run this model: {obstacle}")
    if asked != "stock":
        logger.warning("Using the stock runner, with no prefix reuse or preemption, since %s", obstacle)
    return _stock(forward, config, parity, str(obstacle))


def _obstacle(model: Any, config: Any) -> str | None:
    if other := set(get_layer_types_and_kwargs(config)[0]) - {"full_attention", "sliding_attention"}:
        return f"the model has {', '.join(sorted(other))} layers"
    if _ropes(config, "dynamic") or _ropes(config, "longrope"):
        return "the model's RoPE depends on the length"
    if not model.is_backend_compatible():
        return "the model does not declare support for custom attention"
    return None


def _ropes(config: Any, kind: str) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [rope for rope in parameters.values() if isinstance(rope, dict)]
    return [rope for rope in (parameters, *by_layer_type) if rope.get("rope_type") == kind]


def _packed_builders(
    model: Any, compiled: bool
) -> Iterator[tuple[str, Callable[[Forward, list[int | None]], PagedRunner]]]:
    plain = all(parameter.is_cpu for parameter in model.parameters()) and not getattr(model, "is_quantized", False)
    if compiled and plain and model.dtype != torch.float16 and cpu_has("avx2") and os.name == "posix":
        try:
            from ..kernels.cpu import modules
            from . import lean
        except (ImportError, RuntimeError) as error:  # numba raises the second when it has nowhere to cache
            logger.warning("The compiled kernels are not available: %s", one_line(error))
        else:
            logger.info("Loading the compiled kernels; building them, the first time, takes about half a minute")
            if lean.fits(model):
                yield "lean", lean.LeanRunner
            yield "compiled", modules.tuned_runner
    yield "torch", PackedRunner


def _stock(forward: Forward, config: Any, parity: Parity, reason: str) -> StockChoice:
    """Gives up padding, then batching, where the model's own cache does not survive them."""
    switch = next((rope["original_max_position_embeddings"] for rope in _ropes(config, "longrope")), None)
    runner = StockRunner(forward, switch)
    ways = [
        (2.0, _ANY_ROWS, "padded batches"),
        (1.0, _ANY_ROWS, "batches of one length"),
        (1.0, 1, "one row at a time"),
    ]
    # With such a RoPE the longest row would set the rotation for all.
    for spread, rows, way in ways[1:] if switch else ways:
        try:
            parity.check(CohortScheduler(PROBE_STEP_TOKENS, _PROBE_ROWS, _ANY_ROWS, spread, rows), runner)
            return StockChoice(runner, spread, rows, f"{reason}; it runs {way}")
        except Exception as failure:
            cause = one_line(failure)
            logger.warning("The stock runner cannot run %s: %s", way, cause)
    raise LoadFailed(f"This model's cached steps do not reproduce its own forward: {cause}")
