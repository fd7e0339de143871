"""A CUDA graph's behaviour on a CPU: it replays operations on the tensors that they had, and none of the Python."""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_SIZED_BY_VALUES = {"nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}


def capture(compute):
    compute()
    recording, run = _Recording(), InterpretedFunction.run

    def note_launch(*arguments, **options):
        recording.calls.append(partial(run, *arguments, **options))

    with recording, patch.object(InterpretedFunction, "run", note_launch):
        result = compute()
    return lambda: [call() for call in recording.calls], result


class _Recording(TorchDispatchMode):
    """Refuses what a real recording refuses: a wait for the device, and a tensor made from the host's numbers."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        call, name = partial(operation, *arguments, **options or {}), operation.overloadpacket.__name__
        result = call()
        masked = name.startswith("index") and any(getattr(i, "dtype", 0) == torch.bool for i in tree_leaves(arguments))
        if isinstance(result, int | float) or name in _SIZED_BY_VALUES or masked:
            raise RuntimeError(f"{name} waits for the device")
        if name == "lift_fresh" and result.ndim:
            raise RuntimeError("a tensor is copied from the host")
        self.calls.append(partial(_again, call, tree_leaves(result)))
        return result


def _again(call, targets):
    for target, new in zip(targets, tree_leaves(call()), strict=True):
        if torch.is_tensor(target) and target.data_ptr() != new.data_ptr():
            target.copy_(new)
