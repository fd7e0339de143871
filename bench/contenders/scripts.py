"""The two transformers scripts: generate, then a second forward for the states."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import transformers

from ..models import DEVICE, end_token_ids, load_model
from ..plan import Plan
from ..workloads import Workload
from .base import Contender, Output, process_age

Rows = Sequence[list[int]]


def sampling_options(workload: Workload) -> dict[str, Any]:
    """The full distribution, whatever the checkpoint's own defaults."""
    sampled = {"temperature": workload.temperature, "top_k": 0, "top_p": 1.0} if workload.temperature else {}
    return {"do_sample": bool(sampled), "repetition_penalty": 1.0, **sampled}


def _pad(rows: Rows, side: str) -> tuple[torch.Tensor, torch.Tensor]:
    ids = [torch.tensor(row, device=DEVICE) for row in rows]
    pad = torch.nn.utils.rnn.pad_sequence
    masks = [torch.ones_like(row) for row in ids]
    return pad(ids, batch_first=True, padding_side=side), pad(masks, batch_first=True, padding_side=side)


class TransformersContender(Contender):
    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(plan, cleanup)
        self.precision = plan.stock_dtype or "float32"
        self.version = f"transformers {transformers.__version__}, torch {torch.__version__}"
        self.model = load_model(plan, self.precision)
        self.startup_seconds = process_age()


class Baseline(TransformersContender):
    """One left-padded `generate` over the whole request, and one padded forward."""

    @torch.inference_mode()
    def run(self, workload: Workload) -> Output:
        torch.manual_seed(0)
        prompts = workload.row_prompts
        answers = [[] for _ in prompts] if workload.embeds else self.answers(prompts, workload)
        states = self.states([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
        return Output(answers, states)

    def answers(self, prompts: Rows, workload: Workload) -> list[list[int]]:
        ids, mask = _pad(prompts, "left")
        options = sampling_options(workload) | (
            {"min_new_tokens": workload.max_new_tokens} if workload.ignore_eos else {}
        )
        padded = self.model.generate(
            ids, attention_mask=mask, max_new_tokens=workload.max_new_tokens, pad_token_id=0, **options
        )
        ends = end_token_ids(self.model)
        rows = padded[:, ids.shape[1] :].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]

    def states(self, sequences: Rows) -> list[list[float]]:
        ids, mask = _pad(sequences, "right")
        hidden = self.model(ids, attention_mask=mask, output_hidden_states=True).hidden_states[-1]
        return hidden[torch.arange(len(ids)), mask.sum(1) - 1].tolist()


class Careful(Baseline):
    """Length-sorted batches, and the base model alone, with no cache, for the states."""

    defaults: ClassVar = {"batch_size": 64, "state_batch_tokens": 1024}
    by_workload: ClassVar = {"few-shot": {"batch_size": 8}}

    def answers(self, prompts: Rows, workload: Workload) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        order, size = _by_length(prompts), self.settings["batch_size"]
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            found.update(zip(batch, super().answers([prompts[row] for row in batch], workload), strict=True))
        return [found[row] for row in range(len(prompts))]

    def states(self, sequences: Rows) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        order = _by_length(sequences)
        while order:
            size = max(1, self.settings["state_batch_tokens"] // len(sequences[order[0]]))
            batch, order = order[:size], order[size:]
            ids, mask = _pad([sequences[row] for row in batch], "right")
            # Causal attention never sees padding on the right, and without a mask it takes its fastest kernel.
            hidden = self.model.base_model(ids, use_cache=False).last_hidden_state
            found.update(zip(batch, hidden[torch.arange(len(ids)), mask.sum(1) - 1].tolist(), strict=True))
        return [found[row] for row in range(len(sequences))]


def _by_length(rows: Rows) -> list[int]:
    return sorted(range(len(rows)), key=lambda row: -len(rows[row]))
