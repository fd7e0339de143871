"""Picks the fastest runner that the model's layers allow and the parity check confirms."""

import gc
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ....errors import LoadFailed, one_line
from ....model.hardware import cpu_has
from ....model.spec import ModelSpec
from ..kernels.torch import TorchKernels
from . import graphed
from .base import Runner
from .caches import Caches
from .forward import Forward
from .observation import observe
from .packed import PackedRunner
from .parity import Parity
from .stock import StockRunner, Way

logger = logging.getLogger(__name__)
_Builder = Callable[[Forward], Runner]


@dataclass
class Choice:
    runner: Runner
    forward: Forward
    spec: ModelSpec
    packed: bool
    kernels: str
    reason: str
    # By device: what the runner holds for each token, and for each sequence.
    token_bytes: Counter[str]
    state_bytes: Counter[str]


def choose_runner(load_model: Callable[[], Any], runner: str, kernels: str, graph_rows: int = 0) -> Choice:
    """A packed runner rebuilds the model in place, so after one fails the model is loaded again.

    Where CUDA graphs work, they cover steps of up to `graph_rows` rows.
    """
    failed: dict[str, str] = {}
    while not (choice := _attempt(Forward(load_model()), runner, kernels, graph_rows, failed)):
        gc.collect()  # or the next copy would be loaded beside this one
        torch.cuda.empty_cache()
    return choice


def _attempt(
    forward: Forward, asked: str, asked_kernels: str, graph_rows: int, failed: dict[str, str]
) -> Choice | None:
    """Tries the first kernels that have not failed, and notes it if they do. The model does not outlive that."""
    spec, parity = observe(forward), Parity(forward)
    obstacle = "it was asked for" if asked == "stock" else spec.obstacle
    for kernels, build in () if obstacle else _packed_builders(forward, spec, asked_kernels):
        if kernels in failed:
            obstacle = failed[kernels]
            continue
        try:
            runner = build(forward)
            error = parity.check(forward, runner, paged=True)
        except Exception as failure:
            failed[kernels] = f"the packed runner with {kernels} kernels was refused: {one_line(failure)}"
            logger.warning("Falling back, since %s", failed[kernels])
            return None
        kinds = " and ".join(sorted({layer.kind for layer in spec.layers}))
        reason = f"its layers are {kinds}; parity error {error:.1e} of {parity.tolerance:.1e}"
        choice = Choice(runner, forward, spec, True, kernels, reason, spec.token_bytes, spec.state_bytes)
        return _with_graphs(choice, parity, graph_rows) if kernels == "triton" and graph_rows else choice
    obstacle = obstacle or f"the {asked_kernels} kernels do not run on this device, in this precision"
    if asked == "packed" or asked_kernels not in ("auto", "torch"):
        raise LoadFailed(f"The packed runner cannot run this model: {obstacle}")
    if asked != "stock":
        logger.warning("Using the stock runner, with no prefix reuse, since %s", obstacle)
    return _stock(forward, spec, parity, obstacle)


def _packed_builders(forward: Forward, spec: ModelSpec, asked: str) -> Iterator[tuple[str, _Builder]]:
    model = forward.model
    plain = all(parameter.is_cpu for parameter in model.parameters()) and not getattr(model, "is_quantized", False)
    if asked in ("auto", "cpu") and plain and model.dtype != torch.float16 and cpu_has("avx2") and os.name == "posix":
        try:
            from ..kernels.cpu.kernels import CpuKernels
            from . import lean
        except (ImportError, RuntimeError) as error:  # numba raises the second when it has nowhere to cache
            logger.warning("The compiled kernels are not available: %s", one_line(error))
        else:
            logger.info("Loading the compiled kernels; building them, the first time, takes about half a minute")
            if lean.fits(model):
                yield "lean", lean.LeanRunner
            yield "compiled", partial(PackedRunner, kernels=CpuKernels())
    on_gpus = all(layer.device.type == "cuda" for layer in spec.layers)
    if asked == "triton" or (asked == "auto" and on_gpus):
        try:
            from ..kernels.triton import INTERPRETED, TritonKernels
        except ImportError as error:
            logger.warning("The Triton kernels are not available: %s", one_line(error))
        else:
            if on_gpus or INTERPRETED:
                yield "triton", partial(PackedRunner, kernels=TritonKernels())
    if asked in ("auto", "torch"):
        yield "torch", partial(PackedRunner, kernels=TorchKernels())


def _with_graphs(choice: Choice, parity: Parity, rows: int) -> Choice:
    """Graphs leave the model as it is, so the same runner serves if they fail."""
    assert isinstance(choice.runner, PackedRunner)
    if not (new_capture := graphed.capture_on(choice.forward)):
        return choice
    try:
        runner = graphed.GraphedRunner(choice.forward, choice.runner, new_capture, rows)
        error = parity.check(choice.forward, runner, paged=True)
    except Exception as failure:
        logger.warning("Decoding with no CUDA graphs, which is slower: %s", one_line(failure))
        return replace(choice, reason=f"{choice.reason}; CUDA graphs were refused: {one_line(failure)}")
    return replace(choice, runner=runner, kernels="triton+graphs", reason=f"{choice.reason}, and {error:.1e} in graphs")


def _stock(forward: Forward, spec: ModelSpec, parity: Parity, reason: str) -> Choice:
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
        return Choice(runner, forward, spec, False, "torch", f"{reason}; it runs {way.value}", *sizes)
    raise LoadFailed(f"No runner reproduces the forward of this {forward.config.model_type} model: {cause}")
