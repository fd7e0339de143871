"""What this machine really has."""

import psutil
import torch
from threadpoolctl import threadpool_limits

from ..core.system import memory_limit, usable_cores


def limit_threads(threads: int | None) -> None:
    """For libraries that have loaded already. torch counts the host's cores, and the compiled kernels follow torch."""
    if threads or usable_cores() < torch.get_num_threads():
        torch.set_num_threads(threads or usable_cores())
        threadpool_limits(threads or usable_cores(), "blas")


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def fastest_cpu_dtype() -> torch.dtype:
    """By the hardware's flags: oneDNN also reports bfloat16 where it only emulates it, five times slower."""
    return torch.bfloat16 if cpu_has("avx512_bf16") or cpu_has("amx_bf16") else torch.float32


def free_bytes(device: str) -> int:
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    if limit := memory_limit():
        return min(free, limit - psutil.Process().memory_info().rss)
    return free
