"""What all the kernels' callers share."""

from typing import Any

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):  # Triton takes the current device, wherever the tensors are
        kernel[grid](first, *arguments, **constants)


def padded(width: int) -> int:
    """A tile's side is a power of two, and at least 16 in a product."""
    return max(16, 1 << (width - 1).bit_length())
