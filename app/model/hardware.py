"""What this machine really has."""

import logging
import os
from functools import cache
from pathlib import Path

import psutil
import torch
from threadpoolctl import threadpool_limits

from ..core.errors import LoadFailed, one_line
from ..core.system import memory_limit, usable_cores

logger = logging.getLogger(__name__)
_DEVICE_FILES = Path("/dev")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES")
_NO_CARD = ("", "-1", "void", "none")
_WEIGHTS_SHARE = 0.8  # of a card; the rest is for the KV store and a step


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


def usable_device(asked: str) -> str:
    """`auto` stays where there are cards. It is the CPU only on a machine that shows no sign of having any."""
    if not (asked == "auto" or asked.startswith("cuda")) or torch.cuda.is_available():
        return asked
    if asked == "auto" and (not torch.version.cuda or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_CARD):
        return "cpu"
    signs = [f"{name} is set" for name in _GPU_VARIABLES if os.environ.get(name, "") not in _NO_CARD]
    signs += [f"there is a {path}" for path in sorted(_DEVICE_FILES.glob("nvidia[0-9]*"))]
    if asked == "auto" and not signs:
        _say_once(f"Running on the CPU: {_why_no_card()}")
        return "cpu"
    sign = signs[0] if asked == "auto" else f"device is {asked}"
    raise LoadFailed(f"No GPU can be used, though {sign}: {_why_no_card()}. To serve from the CPU, set device to cpu")


def card_for(weight_bytes: int) -> str | None:
    """The first that holds so many, with room to work."""
    cards = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return next((card for card in cards if weight_bytes <= _WEIGHTS_SHARE * free_bytes(card)), None)


def _why_no_card() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is not built for CUDA"
    try:
        torch.cuda.init()
    except Exception as error:
        return f'torch is built for CUDA {torch.version.cuda}, and says "{one_line(error)}"'
    return f"torch is built for CUDA {torch.version.cuda}, and finds no card"


_say_once = cache(logger.warning)


def check_fit(weight_bytes: int) -> None:
    if weight_bytes > (free := free_bytes("cpu")):
        sizes = f"its weights need {weight_bytes / 1e9:.1f} GB more, and {free / 1e9:.1f} are free"
        raise MemoryError(f"it does not fit: {sizes}")


def free_bytes(device: str) -> int:
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    if limit := memory_limit():
        return min(free, limit - psutil.Process().memory_info().rss)
    return free
