"""Calling a transformers model for chosen states and logits."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...protocol import BEFORE_NORM
from .base import Unsupported

PROBE = [1, 2, 3]
_LOGIT_ROWS = 512


@dataclass
class Pass:
    states: dict[int, Tensor]  # by layer: [rows, tokens, width]
    logits: Iterator[Tensor]  # slices of [chosen tokens, vocabulary]; those after the first are computed on demand
    output: Any


class Forward:
    """Learns from a probe how many states the model has, how wide they are, and where its final norm and head are."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        self.device: torch.device = model.get_input_embeddings().weight.device
        if self.device.type == "meta":  # offloaded, and brought in for each call
            self.device = model.device
        self.devices = sorted({str(each.device) for each in model.parameters() if not each.is_meta})
        self.dtype: torch.dtype = model.dtype
        self.accepts = set(inspect.signature(model.forward).parameters)
        self._probe: dict[str, Any] = {"input_ids": torch.tensor([PROBE], device=self.device), "use_cache": False}

        seen: list[tuple[nn.Module, Any]] = []
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_hook(lambda module, _, out: seen.append((module, out))))
            output = model(**self._probe, output_hidden_states=True)
        self.called = list(dict.fromkeys(module for module, _ in seen))
        if not output.get("hidden_states"):
            raise Unsupported("it returns no hidden states")
        self.depth: int = len(output.hidden_states) - 1
        norms = [(module, normed) for module, normed in seen if "Norm" in type(module).__name__]
        # Gemma 3n merges its streams after its last hidden state, and what its head reads is the norm of that.
        self._merges_streams = hasattr(self.config, "altup_active_idx")
        last = norms[-1][1] if self._merges_streams else output.hidden_states[-1]
        self.final_norm = next((norm for norm, normed in reversed(norms) if _same(normed, last)), None)
        self.width: int = last.shape[-1]
        batch = self._probe["input_ids"].shape
        for name, tensor in (("logits", output.logits), ("states", last)):
            if tensor.shape[:-1] != batch:
                raise Unsupported(f"its {name} are not one vector per token: 3 tokens gave {tuple(tensor.shape)}")
        # Those that are one vector per token.
        self.layers = [n for n, state in enumerate(output.hidden_states) if self._stream(state).shape[:-1] == batch]

        # Two savings, each taken only if it changes nothing. The numbering of chosen layers differs among versions.
        self._head = model.get_output_embeddings()
        self._selective = True
        try:
            middle = self.layers[(len(self.layers) - 1) // 2]
            result = self([middle], torch.tensor([1]), **self._probe)
            self._selective = _same(result.states[middle], self._stream(output.hidden_states[middle]))
            torch.testing.assert_close(next(result.logits), output.logits[0, 1:2], rtol=0.05, atol=0.05)
        except Exception:
            self._head, self._selective = None, False

    def __call__(self, layers: list[int], logits_at: Tensor | None, **inputs: Any) -> Pass:
        """`logits_at` counts tokens row after row, and None is all of them. It never passes through the model's
        arguments, where accelerate would move it to the first device."""
        states: dict[int, Tensor] = {}
        later: list[Tensor] = []

        def choose(hidden: Tensor) -> Tensor:
            first, *rest = hidden.flatten(0, 1)[logits_at].split(_LOGIT_ROWS)
            later.extend(rest)
            return first

        def keep_around_norm(_: nn.Module, arguments: tuple[Tensor, ...], normed: Tensor) -> None:
            states.update({n: state for n, state in ((BEFORE_NORM, arguments[0]), (self.depth, normed)) if n in layers})

        numbered = [layer for layer in layers if not (self.final_norm and layer in (BEFORE_NORM, self.depth))]
        with ExitStack() as hooks:
            if self.final_norm:
                hooks.enter_context(self.final_norm.register_forward_hook(keep_around_norm))
            if self._head and logits_at is not None:
                hooks.enter_context(self._feeding_head(choose))
            output = self.model(
                output_hidden_states=(numbered if self._selective else True) if numbered else False, **inputs
            )
        states.update({layer: self._stream(output.hidden_states[layer]) for layer in numbered})
        first = output.logits.flatten(0, 1)
        return Pass(states, self._logits(first if self._head or logits_at is None else first[logits_at], later), output)

    def use_attention(self, name: str) -> None:
        """In the text model alone, where that sits inside a wrapper."""
        models = (module for module in self.model.modules() if isinstance(module, PreTrainedModel))
        next((model for model in models if model.config is self.config), self.model).set_attn_implementation(name)

    def _logits(self, first: Tensor, later: list[Tensor]) -> Iterator[Tensor]:
        yield first
        for hidden in later:
            # Through the model, on a token of no account, since it may scale or cap what its head gives.
            with self._feeding_head(lambda _: hidden):  # noqa: B023
                logits = self.model(**self._probe).logits[0]
            yield logits

    def _feeding_head(self, replace: Callable[[Tensor], Tensor]) -> Any:
        return self._head.register_forward_pre_hook(lambda _, args: (replace(args[0])[None], *args[1:]))

    def _stream(self, state: Tensor) -> Tensor:
        """Of several streams, the one that the layers work on."""
        return state[self.config.altup_active_idx] if self._merges_streams else state


def _same(output: Any, state: Tensor) -> bool:
    return isinstance(output, Tensor) and output.shape == state.shape and torch.equal(output.to(state), state)
