"""Linear layers and mixtures of experts on the compiled product."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..batch import Indices
from .finish import PLAIN, Target
from .packing import Matrices, empty_matrices, pack, storage_dtype
from .products import Scratch, product, scratch
from .rows import copy_row
from .simd import LANES, pointer
from .team import Member, claim_rows, entry_point, team_size
from .tiles import GROUP, ROWS, TILE, Buffers, Elements, elements, round_up, row_of


class _Work(NamedTuple):
    matrices: Matrices
    inputs: Elements  # [rows, width]
    sources: Indices  # for each row of `out`, its row of `inputs`
    ends: Indices  # for each matrix, where its rows of `out` end
    out: Elements
    tiled: Elements
    room: Scratch


_buffers = Buffers()  # for all of an engine's layers, which run one after another


class PackedMatrices:
    """Matrices of one shape, each [outputs, inputs]. With `int8` they are rounded, if the inputs make whole groups."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, int8: bool = False) -> None:
        self._outputs, inputs = weights[0].shape
        stored = torch.int8 if int8 and inputs % GROUP == 0 else storage_dtype(weights)
        self._matrices = empty_matrices(len(weights), self._outputs, inputs, stored)
        for index, weight in enumerate(weights):
            pack(self._matrices, index, weight, None if biases is None else biases[index])

    def __call__(self, inputs: Tensor, sources: Indices, ends: Indices) -> Tensor:
        """Rows `sources` of `inputs`, each run of them times its own matrix."""
        out = inputs.new_empty(len(sources), self._matrices.biases.shape[1])
        tiled = inputs.new_empty(round_up(len(sources), ROWS), inputs.shape[1])
        room = scratch(team_size(), len(tiled), inputs.shape[1], _buffers)
        work = _Work(self._matrices, elements(inputs), sources, ends, elements(out), elements(tiled), room)
        _products(len(room.sums), work)
        return out[:, : self._outputs]

    def linear(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = self(rows, np.arange(len(rows)), np.array([len(rows)]))
        return output.contiguous().view(*inputs.shape[:-1], self._outputs)


def pack_linear(module: Any, int8: bool) -> None:
    if type(module) in (nn.Linear, Conv1D):
        weight = module.weight.T if type(module) is Conv1D else module.weight
        if weight.shape[1] % LANES == 0:
            module.forward = PackedMatrices([weight], None if module.bias is None else [module.bias], int8).linear
            module.weight = nn.Parameter(weight.new_empty(0))  # models ask it for their dtype and device


def pack_experts(module: Any, int8: bool) -> None:
    """For the experts that transformers stacks in one tensor for each product."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    stacks = [getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names]
    if not any(stack.shape[2] % LANES for stack in stacks):
        biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
        activation = module._apply_gate if module.has_gate else module.act_fn
        up, down = (PackedMatrices(list(stack), bias, int8) for stack, bias in zip(stacks, biases, strict=True))
        module.forward = partial(_experts, len(stacks[0]), activation, up, down)
        for name in names:
            setattr(module, name, nn.Parameter(stacks[0].new_empty(0)))


def _experts(
    count: int,
    activation: Callable[[Tensor], Tensor],
    up: PackedMatrices,
    down: PackedMatrices,
    tokens: Tensor,
    chosen: Tensor,
    shares: Tensor,
) -> Tensor:
    """Sorts the (token, expert) pairs by expert, so that each expert's weights are read once."""
    experts = chosen.numpy().ravel()
    order, ends = experts.argsort(kind="stable"), np.bincount(experts, minlength=count).cumsum()
    outputs = down(activation(up(tokens, order // chosen.shape[1], ends)), np.arange(len(order)), ends)
    by_token = outputs[torch.from_numpy(order.argsort())].view(*chosen.shape, -1)
    return (by_token * shares[..., None].float()).sum(1).to(tokens.dtype)


@entry_point
def _products(member: Member, work: _Work) -> None:
    width, tiled, start = work.inputs.shape[1], pointer(work.tiled), 0
    for matrix in range(len(work.ends)):
        rows = work.ends[matrix] - start
        if rows:
            for row in claim_rows(member, rows):
                copy_row(row_of(tiled, width, row), TILE, pointer(work.inputs[work.sources[start + row]]), LANES, width)
            target = Target(PLAIN, pointer(work.out[start]), tiled)
            product(member, target, tiled, rows, work.matrices, matrix, work.room)
        start += rows
