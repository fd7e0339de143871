"""A model's own cache: what it costs, and how to put two together."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import cache_utils

from .base import Unsupported
from .forward import Forward

_NAMES = ("cache", "past_key_values", "cache_params", "state")
_JOINABLE = {"DynamicLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer"}
_PROBE_TOKENS = 4


class Caches:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self.name = next((name for name in _NAMES if name in forward.accepts), "")
        self._standard = False
        self._standard = type(self._filled(_PROBE_TOKENS)) is cache_utils.DynamicCache
        short, long = (_bytes(self._filled(tokens), set()) for tokens in (_PROBE_TOKENS, 2 * _PROBE_TOKENS))
        self.token_bytes = Counter({device: size // _PROBE_TOKENS for device, size in (long - short).items()})
        self.state_bytes = short - (long - short)

    def new(self) -> Any:
        """None leaves it to the model. A cache would cut at a window that the config names and the forward ignores,
        so every key is kept, and the mask decides as it does in a forward with no cache."""
        if not self._standard:
            return None
        cache = cache_utils.DynamicCache(config=self._forward.model.config)
        for index, layer in enumerate(cache.layers):
            if type(layer) is cache_utils.DynamicSlidingWindowLayer:
                cache.layers[index] = cache_utils.DynamicLayer()
        return cache

    def _filled(self, tokens: int) -> Any:
        ids = torch.arange(1, tokens + 1, device=self._forward.device)[None]
        output = self.name and self._forward.model(input_ids=ids, use_cache=True, **{self.name: self.new()})
        if not output or output.get(self.name) is None:
            raise Unsupported("it returns no cache")
        return output[self.name]


def can_join(cache: Any) -> bool:
    return type(cache) is cache_utils.DynamicCache and all(type(each).__name__ in _JOINABLE for each in cache.layers)


def join(caches: list[Any], length: int) -> None:
    """The first takes the rows of all, each padded or cut on the left to `length` tokens."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        for name in ("keys", "values"):
            if getattr(layers[0], name, None) is not None:
                parts = (getattr(layer, name) for layer in layers)
                setattr(layers[0], name, torch.cat([pad(part, (0, 0, length - part.shape[-2], 0)) for part in parts]))
        for name in ("conv_states", "recurrent_states"):
            for index, state in getattr(layers[0], name, {}).items():
                if state is not None:
                    getattr(layers[0], name)[index] = torch.cat([getattr(layer, name)[index] for layer in layers])


def _bytes(holder: Any, seen: set[int]) -> Counter[str]:
    """Of every tensor that it reaches, by device."""
    if id(holder) in seen or isinstance(holder, nn.Module | type):
        return Counter()
    seen.add(id(holder))
    if isinstance(holder, Tensor):
        return Counter({str(holder.device): holder.nbytes} if holder.ndim else {})
    if not isinstance(holder, list | tuple):
        holder = (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).values()
    return sum((_bytes(each, seen) for each in holder), Counter())
