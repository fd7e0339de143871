"""A checkpoint's tensors, which take memory only while they are used."""

import mmap
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.utils._pytree import tree_map_only

from .hardware import check_fit

_WIDENED_AT_ONCE = 2**19  # values: they stay in a core's cache until they are multiplied


def mapped_tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    """Views of safetensors files. Each gives its pages back when it is dropped, which the library's own do not."""
    tensors = {}
    for path in files:
        with safe_open(path, "pt") as reader, path.open("rb") as file:
            outlines = {name: reader.get_tensor(name) for name in reader.offset_keys()}
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = len(mapping) - sum(each.nbytes for each in outlines.values())  # the format allows no gaps
        for name, outline in outlines.items():
            data = np.frombuffer(mapping, np.uint8, outline.nbytes, start)
            first, last = -(-start // mmap.PAGESIZE), (start + outline.nbytes) // mmap.PAGESIZE
            if first < last and hasattr(mmap, "MADV_DONTNEED"):  # the pages that it shares with no neighbour
                own = first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE
                weakref.finalize(data, mapping.madvise, mmap.MADV_DONTNEED, *own).atexit = False
            tensors[name] = torch.from_numpy(data).view(outline.dtype).view(outline.shape) if len(data) else outline
            start += outline.nbytes
    return tensors


class Widened(Tensor):
    """A 16-bit matrix that acts as its float32 self. A product or a lookup widens a few rows at a time.

    Any other operation widens it for good, so that views and writes mean what they always do.
    """

    _held: list[Tensor]  # one tensor, in a list that aliases share

    def __new__(cls, held: list[Tensor]) -> Self:
        wrapper = Tensor._make_wrapper_subclass(cls, held[0].shape, dtype=torch.float32, device=held[0].device)
        wrapper._held = held
        return wrapper

    def wide(self) -> Tensor:
        self._held[0] = self._held[0].float()
        return self._held[0]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (linear, embedding) and len(args) > 1 and isinstance(args[1], cls):
            inputs, weight, others = args[0], as_stored(args[1]), args[2:]
            if func is embedding:
                return embedding(inputs, weight, *others, **(kwargs or {})).float()
            parts = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
            product = torch.cat([linear(inputs, part.float()) for part in parts], -1)
            bias = others[0] if others else (kwargs or {}).get("bias")
            return product if bias is None else product + bias
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A view must be an inference tensor just if its base is, on whichever of transformers' threads it is made.
        with torch.inference_mode(args[0].is_inference()) if func.is_view else nullcontext():
            if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return cls(args[0]._held)
            if func.overloadpacket is torch.ops.aten.to:  # most often to where it is, and as it is
                return func.decompose(*args, **(kwargs or {}))
            args, kwargs = tree_map_only(cls, cls.wide, (args, kwargs or {}))
            return func(*args, **kwargs)


def widened_on_use(tensor: Tensor) -> Tensor:
    return Widened([tensor]) if tensor.ndim == 2 and tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def as_stored(tensor: Tensor) -> Tensor:
    """The same values, in the precision that holds them now."""
    return tensor._held[0] if isinstance(tensor, Widened) else tensor


def widen(model: nn.Module) -> None:
    """For the weights that torch's own products will read at every step."""
    if added := sum(each.nbytes - as_stored(each).nbytes for each in model.parameters()):
        check_fit(added)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, Widened):
                setattr(module, name, nn.Parameter(parameter.wide(), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, Widened):
                setattr(module, name, buffer.wide())
