"""The recurrent operations of `Kernels`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..batch import PackedBatch, upload

_RUN_TOKENS = 64


def convolve(
    states: Tensor, batch: PackedBatch, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> Tensor:
    """Lays each chunk behind its own window, so that a tap is a fixed distance back for all."""
    on_device, window, device = batch.on(inputs.device), states.shape[1], inputs.device

    def places() -> tuple[Tensor, Tensor]:
        lead = np.arange(len(batch.counts)) * window
        windows = (batch.first_rows + lead)[:, None] + np.arange(window)
        return upload(windows, device), upload(np.arange(len(inputs)) + np.repeat(lead, batch.counts), device)

    windows, oldest = batch.once(("convolve", device, window), places)
    laid = states.new_empty(len(inputs) + windows.numel(), inputs.shape[1])
    laid[windows], laid[oldest + window] = states[on_device.state_slots], inputs.float()
    states[on_device.state_slots] = laid[windows + on_device.counts[:, None]]
    output = laid[oldest] * weight[:, 0]
    for tap in range(1, window + 1):
        output.addcmul_(laid[oldest + tap], weight[:, tap].float())
    output = output if bias is None else output + bias
    return (functional.silu(output) if silu else output).to(inputs.dtype)


def recur(
    states: Tensor,
    batch: PackedBatch,
    value: Tensor,
    query: Tensor,
    key: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    """The chunked form, a run of tokens at a time. All decoding rows make one batch of runs of one token."""
    sharing = value.shape[1] // key.shape[1]
    query, key = query.repeat_interleave(sharing, 1), key.repeat_interleave(sharing, 1)
    output = torch.empty_like(value)
    for slots, rows in _like_chunks(batch, value.device):
        memory = states[slots]
        for run in rows.split(_RUN_TOKENS, 1):
            q, k, v = (
                tensor[run].transpose(1, 2).float() for tensor in (query, key, value)
            )  # [chunks, heads, tokens, .]
            decayed = log_decay[run].transpose(1, 2).cumsum(-1)[..., None]  # since the run began
            between = (decayed - decayed.mT).tril().exp().tril()
            if beta is not None:
                # Each token writes what its key does not yet recall, the run's earlier writes included.
                strength = beta[run].transpose(1, 2)[..., None]
                v = strength * (v - decayed.exp() * (k @ memory))
                if run.shape[1] > 1:
                    v = torch.linalg.solve_triangular(
                        strength * (k @ k.mT) * between, v, upper=False, unitriangular=True
                    )
            output[run] = (decayed.exp() * (q @ memory) + (q @ k.mT * between) @ v).transpose(1, 2).to(output.dtype)
            memory = memory.mul_(decayed[:, :, -1:].exp()).add_((k * between[:, :, -1, :, None]).mT @ v)
        states[slots] = memory
    return output


def scan(
    states: Tensor, batch: PackedBatch, value: Tensor, query: Tensor, key: Tensor, steps: Tensor, rates: Tensor
) -> Tensor:
    output = torch.empty_like(value)
    for slots, rows in _like_chunks(batch, value.device):
        memory = states[slots]
        for row in rows.unbind(1):
            memory = memory.mul_((steps[row, :, None] * rates).exp_()).addcmul_(value[row, :, None], key[row, None])
            output[row] = (memory @ query[row, :, None])[..., 0]
        states[slots] = memory
    return output


def _like_chunks(batch: PackedBatch, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """For each length of chunk, the chunks' slots, and their rows as [chunks, length]."""

    def by_length() -> Iterator[tuple[Tensor, Tensor]]:
        for count in np.unique(batch.counts):
            alike = batch.counts == count
            rows = batch.first_rows[alike, None] + np.arange(count)
            yield upload(batch.state_slots[alike], device), upload(rows, device)

    return batch.once(("like chunks", device), lambda: list(by_length()))
