"""The last layer's state comes after the final norm. A few of vLLM's models return another from their forward."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

Finish = Callable[[torch.Tensor], torch.Tensor]


class _ReachedTheHead(Exception):
    """Ends `compute_logits` before its product, in which all ranks would have to join."""


@torch.inference_mode()
def finisher(model: Any, processors: Sequence[torch.nn.Module], sample: torch.Tensor) -> Finish:
    """From what the forward returns to the state. `processors` are the modules that apply the model's head."""

    def stop(_: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        raise _ReachedTheHead(named["hidden_states"] if "hidden_states" in named else arguments[1])

    def as_the_head_reads(states: torch.Tensor) -> torch.Tensor:
        with ExitStack() as hooks:
            for processor in processors:
                hooks.enter_context(processor.register_forward_pre_hook(stop, with_kwargs=True))
            try:
                model.compute_logits(states)
            except _ReachedTheHead as reached:
                return reached.args[0]
        raise ValueError(f"lasttoken-vllm cannot tell which state the head of {type(model).__name__} reads")

    if as_the_head_reads(sample) is not sample:  # MiMo, Step 3.5 and Kimi K3 leave the norm to `compute_logits`
        return as_the_head_reads
    if scale := getattr(model, "scale_width", None):  # MiniCPM's forward has already divided by it, for the head
        return lambda states: states * scale
    return lambda states: states
