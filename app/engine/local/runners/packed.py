"""The transformers model itself, run over packed tokens with our attention and our KV store."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..kernels.batch import PackedBatch
from ..kernels.torch.attention import AttentionSpec, Layout, TorchStore, upload
from ..scheduling.blocks import BLOCK_TOKENS
from ..step import Step
from .base import StepOutput, Unsupported
from .forward import Forward

_NAME = "lasttoken"
# Arguments that reach an attention function and do not change its result.
_HARMLESS = {"dropout", "position_ids", "use_cache", "output_hidden_states", "output_router_logits", "logits_to_keep"}


class Store(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, variant: AttentionSpec) -> Tensor: ...


StoreMaker = Callable[[int, Tensor, Tensor, AttentionSpec], Store]


def torch_store(blocks: int, key: Tensor, value: Tensor, variant: AttentionSpec) -> Store:
    return TorchStore(blocks, key, value)


class PackedRunner:
    def __init__(self, forward: Forward, windows: list[int | None], make_store: StoreMaker = torch_store) -> None:
        self._forward = forward
        self._windows = windows
        self._make_store = make_store
        self.resize(0)
        # No mask function is registered under this name, so transformers builds no mask.
        AttentionInterface.register(_NAME, _attention)
        forward.model.set_attn_implementation(_NAME)

    def resize(self, blocks: int) -> None:
        self._blocks = blocks
        self._stores: list[Store] = []  # in the order that the model calls attention
        self.block_bytes: Counter[str] = Counter()

    def run(self, step: Step) -> StepOutput:
        batch, device = PackedBatch.of(step), self._forward.device
        self._layout, self._calls = Layout(batch), 0
        states, logits, _ = self._forward(
            step.layers,
            torch.from_numpy(batch.logit_rows),  # on the CPU, it can index a tensor on any device
            input_ids=upload(batch.tokens, device)[None],
            position_ids=upload(batch.positions, device)[None],
            use_cache=False,
            lasttoken_runner=self,
        )
        if not self._calls:
            raise Unsupported("the model does not call the attention interface")
        rows = torch.from_numpy(batch.state_rows)
        return StepOutput({layer: state[0, rows] for layer, state in states.items()}, logits[0])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: AttentionSpec) -> Tensor:
        # The parity check is shorter than most windows, so a model that keeps its window in the mask is caught here.
        if variant.window != self._windows[layer]:
            raise Unsupported(f"layer {layer} declares a window of {self._windows[layer]}, but uses {variant.window}")
        if self._calls == len(self._stores):
            self._stores.append(self._make_store(self._blocks, key, value, variant))
            self.block_bytes[str(key.device)] += BLOCK_TOKENS * (key[0].nbytes + value[0].nbytes)
        self._calls += 1
        return self._stores[self._calls - 1].attend(query, key, value, self._layout, variant)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    lasttoken_runner: PackedRunner,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    others["attention_mask"] = attention_mask
    if unknown := [n for n, given in others.items() if given is not None and given is not False and n not in _HARMLESS]:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    variant = AttentionSpec(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return lasttoken_runner.attend(module.layer_idx, query, key, value, variant)[None], None
