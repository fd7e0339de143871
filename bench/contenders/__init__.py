"""The engines that are compared. Each is imported only in the process that runs it."""

import pkgutil
from contextlib import ExitStack

from ..plan import CannotRun, Plan
from .base import Contender

OURS = {
    "lasttoken": "served:Served",
    "lasttoken-float32": "served:ServedFloat32",
    "lasttoken-no-speculation": "served:ServedWithoutSpeculation",
    "lasttoken-int8": "served:ServedInt8",
    "released": "served:Released",
    "lasttoken-vllm": "vllm:ServedOnVllm",
    "engine": "engine:InProcessEngine",
}
SCRIPTS = {"baseline": "scripts:Baseline", "careful": "scripts:Careful"}
PEERS = {
    "llama.cpp": "llama_cpp:LlamaCpp",
    "libllama": "libllama:Libllama",
    "openvino": "openvino:OpenVino",
    "vllm": "vllm:Vllm",
}
INT8_PEERS = {"libllama-q8": "libllama:LibllamaQ8"}
CONTENDERS = OURS | SCRIPTS | PEERS | INT8_PEERS


def start_contender(name: str, plan: Plan, cleanup: ExitStack) -> Contender:
    try:
        kind = pkgutil.resolve_name(f"{__name__}.{CONTENDERS[name]}")
    except ModuleNotFoundError as error:
        raise CannotRun(f"{error.name} is not installed") from None
    return kind(plan, cleanup)
