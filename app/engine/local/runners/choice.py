"""Picks the fastest runner that the model's layers allow and the parity check confirms."""

import gc
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....core.errors import LoadFailed, one_line
from ....core.system import return_free_memory
from ....model.hardware import cpu_has
from ....model.spec import ModelSpec, context_length
from ....model.weights import widen
from ...protocol import BEFORE_NORM, EngineFacts
from ..kernels.base import Kernels
from ..kernels.torch import TorchKernels
from . import graphed
from .base import Choice, Runner
from .caches import Caches
from .forward import Forward
from .observation import observe
from .packed import PackedRunner
from .parity import Parity
from .stock import StockRunner, Way

logger = logging.getLogger(__name__)
_Builder = Callable[[Forward], tuple[Runner, bool]]  # and whether it is built from the checkpoint's files
_INT8_GROUP = 32  # as in the compiled kernels, which load only where they can run


@dataclass(frozen=True)
class RunnerOptions:
    runner: str = "auto"
    kernels: str = "auto"
    int8: bool = False
    graph_rows: int = 0  # where CUDA graphs work, they cover steps of up to so many rows
    stored: Callable[[], dict[str, Tensor]] = dict  # the checkpoint's tensors, if the model has them unchanged


def choose_runner(load_model: Callable[[], Any], asked: RunnerOptions) -> Choice:
    """A packed runner rebuilds the model in place, so after one fails the model is loaded again."""
    if asked.int8 and (asked.runner == "stock" or asked.kernels not in ("auto", "cpu")):
        chosen = "the stock runner" if asked.runner == "stock" else f"the {asked.kernels} kernels"
        raise LoadFailed(f"quantize int8 needs the compiled CPU kernels, and the other settings ask for {chosen}")
    failed: dict[str, str] = {}
    while not (choice := _attempt(Forward(load_model()), asked, failed)):
        gc.collect()  # or the next copy would be loaded beside this one
        torch.cuda.empty_cache()
    return choice


def _attempt(forward: Forward, asked: RunnerOptions, failed: dict[str, str]) -> Choice | None:
    """Tries the first kernels that have not failed, and notes it if they do. The model does not outlive that."""
    if asked.int8 and (obstacle := _obstacle_to_int8(forward)):
        raise LoadFailed(f"quantize int8 cannot be used: {obstacle}")
    spec, parity = observe(forward), Parity(forward, asked.int8)
    obstacle = "it was asked for" if asked.runner == "stock" else spec.obstacle
    for kernels, build in () if obstacle else _packed_builders(forward, spec, asked):
        if kernels in failed:
            obstacle = failed[kernels]
            continue
        try:
            runner, from_checkpoint = build(forward)
            widen(forward.model)
            error = parity.check(forward, runner, paged=True)
        except Exception as failure:
            failed[kernels] = f"the packed runner with {kernels} kernels was refused: {one_line(failure)}"
            logger.warning("Falling back, since %s", failed[kernels])
            return None
        kinds = " and ".join(sorted({layer.kind for layer in spec.layers}))
        reason = f"its layers are {kinds}; parity error {error:.1e} of {parity.tolerance:.1e}"
        if kernels in ("lean", "compiled"):
            from ..kernels.cpu.matrix_unit import MODE

            reason += {"amx": "; AMX is in use", "modelled": "; AMX is modelled"}.get(MODE, "")
        experts = any(re.search("Expert|Mo[eE]", type(module).__name__) for module in forward.called)
        facts = _facts(forward, "packed", kernels, reason)
        choice = Choice(runner, spec, facts, spec.token_bytes, spec.state_bytes, experts, from_checkpoint)
        graphs = kernels == "triton" and asked.graph_rows
        return _with_graphs(choice, forward, parity, asked.graph_rows) if graphs else choice
    if asked.int8:
        raise LoadFailed(f"quantize int8 cannot be used: {obstacle or 'the compiled CPU kernels do not load'}")
    obstacle = obstacle or f"the {asked.kernels} kernels do not run on this device, in this precision"
    if asked.runner == "packed" or asked.kernels not in ("auto", "torch"):
        raise LoadFailed(f"The packed runner cannot run this model: {obstacle}")
    if asked.runner != "stock":
        logger.warning("Using the stock runner, with no prefix reuse, since %s", obstacle)
    return _stock(forward, spec, parity, obstacle)


def _facts(forward: Forward, runner: str, kernels: str, reason: str) -> EngineFacts:
    readable = {*forward.layers, forward.depth, BEFORE_NORM}
    return EngineFacts(
        device=",".join(forward.devices),
        dtype=str(forward.dtype).removeprefix("torch."),
        runner=runner,
        runner_reason=reason,
        kernels=kernels,
        depth=forward.depth,
        width=forward.width,
        has_final_norm=forward.final_norm is not None,
        context=context_length(forward.config),
        max_batch_tokens=0,
        layers=None if len(forward.layers) > forward.depth else frozenset(readable),
    )


def _obstacle_to_compiling(forward: Forward) -> str | None:
    if not all(parameter.is_cpu for parameter in forward.model.parameters()):
        return f"it runs on a CPU, and this model is on {', '.join(forward.devices)}"
    if getattr(forward.model, "is_quantized", False):
        return "this checkpoint is quantized already"
    if forward.dtype == torch.float16:
        return "it needs the dtype float32 or bfloat16"
    return None if cpu_has("avx2") and sys.platform == "linux" else "it needs Linux, and an x86 CPU with AVX2"


def _obstacle_to_int8(forward: Forward) -> str | None:
    uneven = f"it rounds weights in groups of {_INT8_GROUP}, and this model's width is {forward.width}"
    return _obstacle_to_compiling(forward) or (uneven if forward.width % _INT8_GROUP else None)


def _packed_builders(forward: Forward, spec: ModelSpec, asked: RunnerOptions) -> Iterator[tuple[str, _Builder]]:
    if asked.kernels in ("auto", "cpu") and not _obstacle_to_compiling(forward):
        try:
            from ..kernels.cpu.kernels import CpuKernels
            from .lean_outline import outline_of
        # The second comes from a torch without OpenMP, and the third from numba when it has nowhere to cache.
        except (ImportError, AttributeError, RuntimeError) as error:
            logger.warning("The compiled kernels are not available: %s", one_line(error))
        else:
            logger.info("Loading the compiled kernels; building them, the first time, takes about half a minute")
            if outline := outline_of(forward.model, asked.int8):
                yield "lean", partial(_lean, outline, asked)
            yield "compiled", partial(_packed, CpuKernels(asked.int8))
    if asked.int8:
        return
    on_gpus = all(layer.device.type == "cuda" for layer in spec.layers)
    if asked.kernels == "triton" or (asked.kernels == "auto" and on_gpus):
        try:
            from ..kernels.triton import INTERPRETED, TritonKernels
        except ImportError as error:
            logger.warning("The Triton kernels are not available: %s", one_line(error))
        else:
            if on_gpus or INTERPRETED:
                yield "triton", partial(_packed, TritonKernels())
    if asked.kernels in ("auto", "torch"):
        yield "torch", partial(_packed, TorchKernels())


def _packed(kernels: Kernels, forward: Forward) -> tuple[Runner, bool]:
    return PackedRunner(forward, kernels), False


def _lean(outline: Any, asked: RunnerOptions, forward: Forward) -> tuple[Runner, bool]:
    """From the checkpoint if it can be, since that is how the next start builds it unchecked."""
    from .lean import LeanRunner
    from .lean_weights import from_checkpoint, from_model

    tensors = from_model(forward.model)
    stored = from_checkpoint(outline, asked.stored())
    tensors = stored or tensors
    return_free_memory()
    return LeanRunner(outline, tensors), stored is not None


def _with_graphs(choice: Choice, forward: Forward, parity: Parity, rows: int) -> Choice:
    """Graphs leave the model as it is, so the same runner serves if they fail."""
    assert isinstance(choice.runner, PackedRunner)
    if not (new_capture := graphed.capture_on(forward)):
        return choice
    reason = choice.facts.runner_reason
    try:
        runner = graphed.GraphedRunner(forward, choice.runner, new_capture, rows)
        error = parity.check(forward, runner, paged=True)
    except Exception as failure:
        logger.warning("Decoding with no CUDA graphs, which is slower: %s", one_line(failure))
        reason += f"; CUDA graphs were refused: {one_line(failure)}"
        return replace(choice, facts=replace(choice.facts, runner_reason=reason))
    facts = replace(choice.facts, kernels="triton+graphs", runner_reason=f"{reason}, and {error:.1e} in graphs")
    return replace(choice, runner=runner, facts=facts)


def _stock(forward: Forward, spec: ModelSpec, parity: Parity, reason: str) -> Choice:
    widen(forward.model)
    for way in Way:
        try:
            caches = None if way is Way.UNCACHED else Caches(forward)
            runner = StockRunner(forward, way, caches)
            parity.check(forward, runner, paged=False)
        except Exception as failure:
            cause = one_line(failure)
            logger.warning("The stock runner cannot run %s: %s", way.value, cause)
            continue
        sizes = (caches.token_bytes, caches.state_bytes) if caches else (Counter[str](), Counter[str]())
        return Choice(runner, spec, _facts(forward, "stock", "torch", f"{reason}; it runs {way.value}"), *sizes)
    raise LoadFailed(f"No runner reproduces the forward of this {forward.config.model_type} model: {cause}")
