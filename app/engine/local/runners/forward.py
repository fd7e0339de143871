"""Calling a transformers model for chosen states and logits."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...protocol import BEFORE_NORM


class Forward:
    """Learns from one probe how many states the model has, how wide they are, and where its final norm is."""

    def __init__(self, model: Any) -> None:
        self.use(model)

    def use(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.accepts = set(inspect.signature(model.forward).parameters)

        seen: list[tuple[nn.Module, Tensor]] = []
        norms = [module for module in model.modules() if "Norm" in type(module).__name__]
        hooks = [norm.register_forward_hook(lambda norm, _, output: seen.append((norm, output))) for norm in norms]
        output = model(input_ids=torch.tensor([[1, 2, 3]], device=self.device), output_hidden_states=True)
        for hook in hooks:
            hook.remove()
        last = output.hidden_states[-1]
        self.depth: int = len(output.hidden_states) - 1
        self.width: int = last.shape[-1]
        self.final_norm = next((norm for norm, normed in reversed(seen) if _same(normed, last)), None)

    def __call__(self, layers: list[int], logits_at: Tensor, **inputs: Any) -> tuple[dict[int, Tensor], Tensor, Any]:
        """States by layer as [rows, tokens, width], logits as [rows, logits_at, vocabulary], and the raw output."""
        states: dict[int, Tensor] = {}
        hook = None
        if BEFORE_NORM in layers and self.final_norm is not None:
            hook = self.final_norm.register_forward_pre_hook(lambda _, args: states.update({BEFORE_NORM: args[0]}))
        numbered = [layer for layer in layers if layer != BEFORE_NORM]
        if "logits_to_keep" in self.accepts:
            inputs["logits_to_keep"] = logits_at
        try:
            output = self.model(output_hidden_states=numbered or False, **inputs)
        finally:
            if hook:
                hook.remove()
        states.update({layer: output.hidden_states[layer] for layer in numbered})
        return states, output.logits if "logits_to_keep" in inputs else output.logits[:, logits_at], output


def _same(output: Any, state: Tensor) -> bool:
    return isinstance(output, Tensor) and output.shape == state.shape and torch.equal(output.to(state), state)
