"""What this machine really has."""

from pathlib import Path

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def fastest_cpu_dtype() -> torch.dtype:
    """By the hardware's flags: oneDNN also reports bfloat16 where it only emulates it, five times slower."""
    return torch.bfloat16 if cpu_has("avx512_bf16") or cpu_has("amx_bf16") else torch.float32


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Intel's AMX, which torch's products use and the compiled kernels do not."""
    return dtype == torch.bfloat16 and cpu_has("amx_bf16")


def free_bytes(device: str) -> int:
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
