"""Stand-ins for several cards. Tensors stay on the CPU, but say that they are elsewhere, and mix as CUDA's do."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FIRST, SECOND = "cpu:0", "cpu:1"
_HOST = torch.device("cpu")
_MOVES = {"to", "cpu", "type_as"}
_ANY_DEVICES = {"copy_", "is_set_to", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "__set__"}


def _place(tensor):
    """The mark is on the storage, so that views and parameters have it too."""
    return getattr(tensor.untyped_storage(), "place", tensor.device)


class Cards(TorchFunctionMode):
    """Holds on the thread that enters it."""

    def __torch_function__(self, function, _, arguments=(), options=None):
        options, name = options or {}, function.__name__
        if name == "__get__" and (attribute := function.__self__.__name__) in ("device", "is_cpu"):
            return _place(arguments[0]) if attribute == "device" else _place(arguments[0]) == _HOST
        if name == "numpy" and _place(arguments[0]) != _HOST:
            raise TypeError("a tensor on a card cannot be read by numpy")
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        if name in _MOVES:
            return self._moved(function, arguments, options)
        indices = tree_leaves(arguments[1]) if name in ("__getitem__", "__setitem__") else []
        free = {id(each) for each in tensors if not each.ndim} | set(map(id, indices))
        places = {_place(each) for each in tensors if _place(each) != _HOST or id(each) not in free}
        if len(places) > 1 and name not in _ANY_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {places}")
        result = function(*arguments, **options)
        place = torch.device(options.get("device") or next(iter(places), _HOST))
        held = {id(each.untyped_storage()) for each in tensors}
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and id(each.untyped_storage()) not in held:
                each.untyped_storage().place = place
        return result

    def _moved(self, function, arguments, options):
        source, *given = *arguments, *options.values()
        named = (_place(each) if isinstance(each, Tensor) else each for each in given)
        place = next((torch.device(each) for each in named if isinstance(each, str | torch.device)), _place(source))
        place = _HOST if function.__name__ == "cpu" else place
        result = function(*arguments, **options)
        if place != _place(source):
            result = result.clone()
        elif result.dtype == source.dtype:
            return source
        result.untyped_storage().place = place
        return result
