"""Where a run computes, and with which random numbers."""

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment

from ..core.errors import InvalidInput


def open_accelerator(device: str, mixed_precision: bool) -> Accelerator:
    present = torch.accelerator.current_accelerator(check_available=True)
    if device not in ("auto", "cpu"):
        wanted = torch.device(device)
        if present is None or present.type != wanted.type or (wanted.index or 0) >= torch.accelerator.device_count():
            raise InvalidInput(f"device: this machine has no {device}")
    on_cpu = device == "cpu" or present is None
    # accelerate keeps one precision and device per process; without this the first trainer would choose for all.
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch_environment(**({"accelerate_torch_device": device} if ":" in device else {})):
        # It would ignore fp16 on a CPU. None leaves the choice to `accelerate launch`.
        return Accelerator(cpu=on_cpu, mixed_precision=("bf16" if on_cpu else "fp16") if mixed_precision else None)


def reseed(accelerator: Accelerator, seed: int, step: int) -> None:
    """Each step has a random stream of its own, so a checkpoint needs no generator state."""
    mixed = int(np.random.SeedSequence([seed, step, accelerator.process_index]).generate_state(1)[0])
    torch.default_generator.manual_seed(mixed)
    if accelerator.device.type != "cpu":
        torch.get_device_module(accelerator.device).manual_seed(mixed)
