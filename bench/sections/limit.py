"""The model's matrix products alone, by the fastest of torch's kernels at each step size."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from ..machine import has_bfloat16
from ..models import DEVICE, load_model
from ..plan import CannotRun, Inputs, Record
from ..workloads import Workload

_DECODE_ROWS = (1, 8, 32, 64)
_PREFILL_ROWS = 512
_TRIES = 4


@dataclass(frozen=True)
class Kernel:
    dtype: torch.dtype
    pack: Callable[[torch.Tensor], Any] = lambda weight: weight
    multiply: Callable[[torch.Tensor, Any], torch.Tensor] = linear


def _kernels() -> dict[str, Kernel]:
    if DEVICE == "cuda":
        return {"linear, bfloat16": Kernel(torch.bfloat16)}
    onednn, quantized = torch.ops.mkldnn, torch.ops.quantized
    prepacked = (
        lambda weight: onednn._reorder_linear_weight(weight, _DECODE_ROWS[-1]),
        lambda rows, weight: onednn._linear_pointwise(rows, weight, None, "none", [], ""),
    )
    kernels = {"linear, float32": Kernel(torch.float32), "oneDNN prepacked, float32": Kernel(torch.float32, *prepacked)}
    if "fbgemm" in torch.backends.quantized.supported_engines:
        kernels["fbgemm, float16 weights"] = Kernel(
            torch.float32, quantized.linear_prepack_fp16, quantized.linear_dynamic_fp16
        )
    if has_bfloat16():
        kernels["oneDNN prepacked, bfloat16"] = Kernel(torch.bfloat16, *prepacked)
    return kernels


@torch.inference_mode()
def measure(inputs: Inputs) -> Iterator[Record]:
    weights = _weights(load_model(inputs.plan, "bfloat16"))
    best: dict[int, float] = {}
    for name, kernel in _kernels().items():
        packed = [(weight.shape[1], kernel.pack(weight.to(kernel.dtype))) for weight in weights]
        seconds = {rows: _step_seconds(kernel, packed, rows) for rows in _DECODE_ROWS}
        seconds[_PREFILL_ROWS] = _step_seconds(kernel, packed[:-1], _PREFILL_ROWS)  # prompts need no logits
        best = {rows: min(taken, best.get(rows, taken)) for rows, taken in seconds.items()}
        yield {"kind": "products", "kernel": name, "rates": [[rows, rows / taken] for rows, taken in seconds.items()]}
    for name in inputs.plan.workloads:
        workload = inputs.workloads[name]
        seen = (record["lengths"] for record in inputs.records if record.get("workload") == name and "runs" in record)
        lengths = next(seen, [workload.max_new_tokens] * len(workload.row_prompts))
        yield {"kind": "limit", "workload": name, "tokens_per_second": limit(workload, lengths, best)}


def limit(workload: Workload, lengths: list[int], step_seconds: dict[int, float]) -> float:
    """Tokens per second if only products took time: a shared prefix read once, then a step per token."""
    prompt_tokens = sum(map(len, workload.prompts))
    computed = prompt_tokens - len(workload.shared_prefix) * (len(workload.prompts) - 1)
    seconds = computed * step_seconds[_PREFILL_ROWS] / _PREFILL_ROWS
    if workload.embeds:
        return prompt_tokens / seconds
    running = [sum(length > step for length in lengths) for step in range(max(lengths))]
    seconds += np.interp(running, _DECODE_ROWS, [step_seconds[rows] for rows in _DECODE_ROWS]).sum()
    return float(sum(lengths) / seconds)


def _weights(model: Any) -> list[torch.Tensor]:
    """Projections of one input are joined, as engines do. The output head comes last."""
    groups: dict[str, list[torch.Tensor]] = {}
    for name, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Linear):
            joined = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace(".up_proj", ".gate_proj")
            groups.setdefault(joined, []).append(module.weight)
    if not groups or any(parameter.ndim > 2 for parameter in model.parameters()):
        raise CannotRun("only dense models made of torch.nn.Linear are measured")
    return [*map(torch.cat, groups.values()), model.get_output_embeddings().weight]


def _step_seconds(kernel: Kernel, packed: list[tuple[int, Any]], rows: int) -> float:
    widths = {width for width, _ in packed}
    activations = {width: torch.randn(rows, width, dtype=kernel.dtype, device=DEVICE) for width in widths}
    tries = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        for width, weight in packed:
            product = kernel.multiply(activations[width], weight)
        product[0, 0].item()  # waits for a GPU
        tries.append(time.perf_counter() - started)
    return min(tries)
