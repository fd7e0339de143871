"""Compiles the kernels, as real models call them, for cards that need not be here: python -m tests.gpu.compiling

It runs in a process of its own, since Triton either interprets or compiles. It prints one line of JSON for each kernel.
"""

import argparse
import json
import random
from functools import partialmethod
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lasttoken.engine.local.kernels.triton import TritonKernels, attention, norm, recurrent
from lasttoken.engine.local.kernels.triton.store import TritonStore
from lasttoken.model.spec import AttentionSpec
from tests.gpu import cases

KERNELS = attention.attend, attention.merge, recurrent._convolve, recurrent._recur, recurrent._scan, norm._rms_norm
# Query heads, heads of keys, and the two widths. The first two have every option between them.
SHAPES = {
    "gpt-oss, capped": (64, 8, 64, 64),
    "deepseek": (128, 1, 576, 512),
    "llama": (32, 8, 128, 128),
    "qwen3.5": (16, 4, 256, 256),
    "phi3": (32, 32, 96, 96),
    "gemma4": (16, 2, 512, 512),
}
STEPS = [(700, 1), (0, 40)], [(5, 1)], [(16, 1), (3, 2), (40, 1), (9, 33)], [(0, 16), (2000, 1), (1, 1)]


def call_all(dtype, shapes):
    for spans, reach in zip(STEPS, ({}, {"window": 128}, {"chunk": 12}, {"window": 1}), strict=True):
        batch, blocks = cases.batch_of(spans, random.Random(0))
        tokens = len(batch.tokens)
        for name in shapes:
            sinks = torch.zeros(64, dtype=dtype, device=cases.DEVICE)
            options = {"gpt-oss, capped": {"sinks": sinks, "softcap": 30}, "deepseek": {"latent": True}}.get(name, {})
            spec = AttentionSpec(cases.DEVICE, dtype, *SHAPES[name], 0.1, **options, **reach)
            inputs = (each.clone() for each in cases.attention_inputs(spec, batch))
            TritonStore(spec, blocks).attend(*inputs, batch, spec)
        for operation, (states, *inputs) in (
            (TritonKernels.convolve, cases.convolve_inputs(tokens, 1024, 4, True, True, dtype)),
            (TritonKernels.recur, cases.recur_inputs(tokens, 4, 2, 128, 128, True, dtype)),
            (TritonKernels.scan, cases.scan_inputs(tokens, 1024, 16)),
        ):
            operation(states, batch, *(each.clone() if torch.is_tensor(each) else each for each in inputs))
        rows = cases.normal(tokens, 4096, dtype=dtype).clone()
        norm.rms_norm(rows, rows[0], 0.0, 1e-6)


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu.compiling", description=__doc__)
    parser.add_argument("--all", action="store_true", help="more shapes, and every precision")
    everything = parser.parse_args().all
    triton.JITFunction.run = partialmethod(_compile_only, triton.JITFunction.run)
    for target in (80, 90):
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda target=target: target,
                get_current_stream=lambda _: 0,
                get_current_target=lambda target=target: GPUTarget("cuda", target, 32),
            )
        )
        for dtype in (torch.bfloat16, torch.float16, torch.float32) if everything else (torch.bfloat16,):
            call_all(dtype, list(SHAPES)[: None if everything else 2])
        for kernel in KERNELS:
            for built in kernel.device_caches[target][0].values():
                facts = {"shared_bytes": built.metadata.shared, "binary_bytes": len(built.asm["cubin"])}
                print(json.dumps({"kernel": built.name, "target": f"sm_{built.metadata.target.arch}", **facts}))


def _compile_only(kernel, run, *arguments, **options):
    return run(kernel, *arguments, **options | {"warmup": True})


if __name__ == "__main__":
    main()
