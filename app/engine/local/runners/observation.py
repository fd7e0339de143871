"""Derives a model's description from what its forward really does. A config may hold keys that nothing reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from ....core.errors import one_line
from ....model.spec import AttentionSpec, ModelSpec, RecurrentSpec, rope_switch
from .base import Unsupported
from .forward import Forward
from .mixing import Operation, Unmixed, divert, mixed_by

_NAME = "lasttoken_observed"
_TOKENS = len(Unmixed.positions)
_FAR = 2**18 + 5


def observe(forward: Forward) -> ModelSpec:
    model, observer, switch = forward.model, _Observer(), rope_switch(forward.config)
    own_attention = forward.config._attn_implementation
    AttentionMaskInterface.register(_NAME, _mask)
    try:
        divert(forward, _NAME)
        with mixed_by(observer):
            model(input_ids=observer.positions.to(forward.device)[None], use_cache=False)
    except Exception as error:
        return ModelSpec((), switch, f"its forward cannot be taken apart: {one_line(error)}")
    finally:
        forward.use_attention(own_attention)
    if not observer.layers:
        return ModelSpec((), switch, "it mixes tokens with code of its own")
    if switch:
        return ModelSpec((), switch, "its RoPE depends on the length")
    if "position_ids" not in forward.accepts and any(isinstance(each, AttentionSpec) for each in observer.layers):
        return ModelSpec((), switch, "it cannot be told its tokens' positions")
    return ModelSpec(tuple(observer.layers))


@dataclass
class _Mask:
    """Reaches each attention layer in place of the mask that it would get."""

    visible: Callable[..., Tensor]
    size: int | None
    device: Any

    def __getitem__(self, _: Any) -> "_Mask":
        """Gemma 4 slices it to the queries that it keeps, which here are all of them."""
        return self

    @cached_property
    def reach(self) -> dict[str, int]:
        """Asks the mask's own function which keys a query sees, on either side of its size and far past it."""
        size = self.size or _TOKENS
        queries = torch.tensor([1, size - 1, size, 2 * size + 1, _FAR], device=self.device)[:, None]
        keys = torch.arange(min(queries.max().item(), 16 * _FAR) + 2, device=self.device)[None]
        first = torch.zeros((), dtype=torch.long, device=self.device)
        seen = self.visible(first, first, queries, keys)
        for reach, oldest in (
            ({}, first),
            ({"window": size}, queries - size + 1),
            ({"chunk": size}, queries // size * size),
        ):
            if torch.equal(seen, (keys <= queries) & (keys >= oldest)):
                return reach
        raise Unsupported("its mask is not causal, sliding or chunked")


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, device: Any = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size, device)


class _Observer(Unmixed):
    def __init__(self) -> None:
        self.layers: list[AttentionSpec | RecurrentSpec] = []
        self._stored: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        if mask is not None and not isinstance(mask, _Mask):
            raise Unsupported("it builds a mask of its own")
        if len(key) != _TOKENS or len(query) != _TOKENS:
            raise Unsupported("its attention does not have one key for each token")
        same = (layer for layer, pair in self._stored.items() if pair[0].is_set_to(key) and pair[1].is_set_to(value))
        options |= {"shares": next(same, None), **(mask.reach if mask else {})}
        self._stored[len(self.layers)] = key, value
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        self.layers.append(AttentionSpec(key.device, key.dtype, *sizes, **options))
        return super().attend(query, key, value, mask)

    def carry(self, operation: Operation, shape: tuple[int, ...], inputs: Tensor, *arguments: Any) -> Tensor:
        self.layers.append(RecurrentSpec(inputs.device, shape))
        return super().carry(operation, shape, inputs)
