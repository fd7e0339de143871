"""Linear layers and mixtures of experts on the compiled product."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .products import PLAIN, pack, product, storage_dtype
from .rows import copy_row
from .simd import LANES, kernel, pointer
from .team import claim_rows, entry_point, join, launch, team_size
from .tiles import PANEL, ROWS, TILE, aligned, element_type, elements, round_up, row_of


class _Work(NamedTuple):
    weights: Any  # [matrices, packed]
    biases: Any  # [matrices, columns]
    inputs: Any  # [rows, width]
    sources: Any  # for each row of `out`, its row of `inputs`
    ends: Any  # for each matrix, where its rows of `out` end
    out: Any
    tiled: Any
    sums: Any  # for each thread


class PackedMatrices:
    """Matrices of one shape, each [outputs, inputs]."""

    def __init__(self, weights: Sequence[Tensor], biases: Tensor | None) -> None:
        self._outputs, inputs = weights[0].shape
        columns, stored = round_up(self._outputs, PANEL), storage_dtype(list(weights))
        self._weights = aligned(len(weights), columns * inputs, dtype=element_type(stored))
        for weight, packed in zip(weights, self._weights, strict=True):
            pack(weight, stored, packed)
        self._biases = aligned(len(weights), columns)
        if biases is not None:
            self._biases[:, : self._outputs] = biases.float().numpy()
        self._sums = aligned(team_size(), 2 * TILE)

    def __call__(self, inputs: Tensor, sources: NDArray[np.int64], ends: NDArray[np.int64]) -> Tensor:
        """Rows `sources` of `inputs`, each run of them times its own matrix."""
        out = inputs.new_empty(len(sources), self._biases.shape[1])
        tiled = inputs.new_empty(round_up(len(sources), ROWS), inputs.shape[1])
        buffers = elements(out), elements(tiled), self._sums
        launch(
            _products, len(self._sums), _Work(self._weights, self._biases, elements(inputs), sources, ends, *buffers)
        )
        return out[:, : self._outputs]

    def linear(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = self(rows, np.arange(len(rows)), np.array([len(rows)]))
        return output.contiguous().view(*inputs.shape[:-1], self._outputs)


def pack_linear(module: Any) -> None:
    if type(module) in (nn.Linear, Conv1D):
        weight = module.weight.T if type(module) is Conv1D else module.weight
        if weight.shape[1] % LANES == 0:
            module.forward = PackedMatrices([weight], module.bias).linear
            module.weight = nn.Parameter(weight.new_empty(0))  # models ask it for their dtype and device


def pack_experts(module: Any) -> None:
    """For the experts that transformers stacks in one tensor for each product."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    stacks = [getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names]
    if not any(stack.shape[2] % LANES for stack in stacks):
        biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
        activation = module._apply_gate if module.has_gate else module.act_fn
        up, down = map(PackedMatrices, map(list, stacks), biases)
        module.forward = partial(_experts, len(stacks[0]), activation, up, down)
        for name in names:
            setattr(module, name, nn.Parameter(stacks[0].new_empty(0)))


def _experts(
    count: int,
    activation: Any,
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
def _products(threads: int, board: Any, work: _Work) -> None:
    for thread in prange(threads):
        _multiply_runs(join(board, thread, threads), thread, work)


@kernel
def _multiply_runs(member: Any, thread: int, work: _Work) -> None:
    width, tiled, start = work.inputs.shape[1], pointer(work.tiled), 0
    for matrix in range(len(work.weights)):
        rows = work.ends[matrix] - start
        if rows:
            for row in claim_rows(member, rows):
                copy_row(row_of(tiled, width, row), TILE, pointer(work.inputs[work.sources[start + row]]), LANES, width)
            outputs, sums = (pointer(work.out[start]), tiled), pointer(work.sums[thread])
            product(member, outputs, PLAIN, tiled, work.weights[matrix], work.biases[matrix], rows, sums)
        start += rows
