"""The hardware that a figure was measured on."""

import os
import platform
import re
from pathlib import Path

import psutil

_NOTABLE_FLAGS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "bf16")

AVX2_ONLY = {  # each library's own switch; llama.cpp has none, and is built for AVX2 instead
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def cores() -> int:
    """Physical cores that this process may use: the thread count of every contender."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _cpu_field(name: str) -> str:
    found = re.search(rf"^(?:{name})\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def cpu_flags() -> list[str]:
    present = _cpu_field("flags|Features").split()
    if AVX2_ONLY.items() <= os.environ.items():
        return ["held to avx2"]
    return [flag for flag in _NOTABLE_FLAGS if flag in present]


def has_avx512() -> bool:
    return "avx512f" in _cpu_field("flags").split()


def has_bfloat16() -> bool:
    return any("bf16" in flag for flag in cpu_flags())


def describe_machine() -> str:
    name = _cpu_field("model name") or platform.machine()
    memory = psutil.virtual_memory().total / 1e9
    return f"{cores()} cores of {name} ({', '.join(cpu_flags())}), {memory:.0f} GB, Python {platform.python_version()}"
