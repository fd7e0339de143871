"""The one training loop, for any module that returns named losses."""

import json
import logging
import math
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor, nn

from ..core.errors import Conflict, InvalidInput, NonFiniteOutput
from . import checkpoints, guardrails, loss_weights
from .config import TrainerConfig
from .data import Batch, Examples, Indices
from .devices import open_accelerator, reseed
from .loss_weights import Losses
from .sampling import evaluation_batches, sampler_for

Callback = Callable[["Trainer", Losses, int], object]

logger = logging.getLogger(__name__)

_EVAL_BATCH_FACTOR = 4  # no activations are kept, so more fits
_FREE_ON_RESUME = {"output_dir", "device", "log_every_n_steps", "save_every_n_steps"}


def rate_factor(step: int, warmup_steps: int, total_steps: int) -> float:
    """The share of the peak rate at a step, counted from 1: a linear warmup, then a cosine down to a tenth."""
    if step <= warmup_steps:
        return step / warmup_steps
    done = min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return 0.1 + 0.45 * (1 + math.cos(math.pi * done))


class Trainer:
    """`model(batch)` returns scalar losses under keys `l_*`, and may add `scores`, the probabilities of `label`.

    The model may have `loss_weights` (start weights, default 1) and `loss_thresholds` (for dynamic weights).
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        eval_dataset: Any = None,
        config: TrainerConfig | None = None,
        callbacks: Iterable[Callback] | None = None,
    ) -> None:
        self.model = model
        self.config = config = config or TrainerConfig()
        self.callbacks = list(callbacks or ())
        self._train = Examples(train_dataset, "training")
        self._eval = None if eval_dataset is None else Examples(eval_dataset, "validation")
        self._sampler = sampler_for(self._train, config)
        self._start_weights: Losses = dict(getattr(model, "loss_weights", {}))
        self._thresholds: Losses = getattr(model, "loss_thresholds", {}) | config.pd_config.thresholds
        self._progress = checkpoints.Progress()
        self._best_loss = math.inf
        self._best_weights: checkpoints.Weights | None = None

        self.accelerator = open_accelerator(config.device, config.fp16)
        # accelerate patches what it prepares, so it gets a wrapper and the caller's module stays as it was.
        self._forward = self.accelerator.prepare(nn.Sequential(model))
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        adamw = torch.optim.AdamW(self._parameters, config.learning_rate, weight_decay=config.weight_decay, fused=True)
        # Only a scaler needs accelerate's wrapper, which searches the import path twice a step.
        self.optimizer = self.accelerator.prepare(adamw) if self.accelerator.scaler else adamw
        self.steps_per_epoch = -(-len(self._sampler) // self.accelerator.num_processes)
        self.total_steps = config.num_epochs * self.steps_per_epoch
        self._run = self._describe_run() if config.output_dir else {}

    @property
    def is_main(self) -> bool:
        return self.accelerator.is_main_process

    @property
    def step(self) -> int:
        return len(self._progress.history)

    @property
    def history(self) -> list[Losses]:
        return self._progress.history

    @property
    def alerts(self) -> list[str]:
        return self._progress.alerts

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return self._progress.evaluations

    @property
    def loss_weights(self) -> Losses:
        return self._progress.loss_weights

    def train(self) -> list[Losses]:
        """Each step's terms and weighted `total`. Continues from the newest checkpoint in `output_dir`."""
        self._resume()
        self._forward.train()
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        with torch.random.fork_rng(devices=[]):
            for epoch in range(self.step // self.steps_per_epoch, self.config.num_epochs):
                batches = self._sampler.batches(epoch)
                for place in range(self.step % self.steps_per_epoch, self.steps_per_epoch):
                    self._learn(batches[(place * processes + rank) % len(batches)])
                    self._after_step()
        self._save(checkpoints.FINAL)
        self._forward.eval()
        return self._progress.history

    @torch.no_grad()
    def evaluate(self) -> Losses:
        """Mean validation losses. `total` uses the start weights, so that any two steps compare."""
        if self._eval is None:
            raise InvalidInput("This trainer has no eval_dataset")
        size = _EVAL_BATCH_FACTOR * self.config.batch_size
        batches = evaluation_batches(len(self._eval), size, self._eval.column("group"))
        was_training = self.model.training
        self.model.eval()
        reseed(self.accelerator, self.config.seed, 0)
        parts = []
        for indices in batches[self.accelerator.process_index :: self.accelerator.num_processes]:
            with self.accelerator.autocast():
                terms = _terms(self.model(self._on_device(self._eval.batch(indices))))
            parts.append({term: loss.item() * len(indices) for term, loss in terms.items()})
        self.model.train(was_training)
        parts = gather_object(parts)
        losses = {term: sum(part[term] for part in parts) / len(self._eval) for term in parts[0]}
        _require_finite(losses, f"in validation after step {self.step}")
        return losses | {"total": self._fixed_total(losses)}

    def restore_best(self) -> None:
        """Gives the model its weights from the best evaluation, if there was one."""
        if self._best_weights is not None:
            self.model.load_state_dict(self._best_weights)

    def discard_checkpoints(self, keep_resumable: bool = False) -> None:
        """Makes `train` start afresh; with `keep_resumable`, only if the checkpoints are another run's."""
        folder = self.config.output_dir
        if folder and self.is_main and (not keep_resumable or checkpoints.changed(folder, self._run)):
            checkpoints.discard(folder)
        self.accelerator.wait_for_everyone()

    def _learn(self, indices: Indices) -> None:
        config, step = self.config, self.step + 1
        reseed(self.accelerator, config.seed, step)
        batch = self._on_device(self._train.batch(indices))
        outputs = self._forward(batch)
        terms = _terms(outputs)
        if step == 1:
            self._start(terms)
        terms["total"] = sum((weight * terms[term] for term, weight in self.loss_weights.items()), torch.tensor(0.0))
        self.optimizer.zero_grad()
        self.accelerator.backward(terms["total"])
        norm = self.accelerator.clip_grad_norm_(self._parameters, config.max_grad_norm)
        losses = self._record(terms, outputs.get("scores"), batch.get("label"))
        # With a float16 scaler an overflowing gradient is routine: it skips the step and lowers its scale.
        _require_finite(losses | ({} if self.accelerator.scaler else {"the gradient": norm.item()}), f"at step {step}")
        rate = config.learning_rate * rate_factor(step, config.warmup_steps, self.total_steps)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self._progress.history.append(losses)

    def _start(self, terms: Batch) -> None:
        if unknown := sorted(self.config.pd_config.thresholds.keys() - terms.keys()):
            raise InvalidInput(f"pd_config.thresholds: no loss is named {unknown[0]}; there are {', '.join(terms)}")
        self._progress.loss_weights = {term: self._start_weights.get(term, 1.0) for term in terms}

    def _record(self, terms: Batch, scores: Tensor | None, labels: Tensor | None) -> Losses:
        """Averages over processes, so that all of them take the same decisions."""
        values = np.array([loss.item() for loss in terms.values()])
        if scores is None or labels is None:
            seen = guardrails.tally()
        else:
            seen = guardrails.tally(scores.detach().float().cpu().numpy().ravel(), labels.cpu().numpy().ravel())
        if self.accelerator.num_processes > 1:
            packed = torch.tensor([*values, *seen.ravel()], dtype=torch.float32, device=self.accelerator.device)
            values, flat = np.split(self.accelerator.reduce(packed, "mean").cpu().numpy(), [len(values)])
            seen = flat.reshape(seen.shape)
        self._progress.epoch_scores += seen
        return dict(zip(terms, values.tolist(), strict=True))

    def _after_step(self) -> None:
        config, progress, step = self.config, self._progress, self.step
        if config.use_pd and step % config.pd_config.every_n_steps == 0:
            recent = progress.history[-config.pd_config.every_n_steps :]
            progress.loss_weights = loss_weights.adjusted(self.loss_weights, recent, self._thresholds, config.pd_config)
        if step % self.steps_per_epoch == 0:
            self._check_epoch()
        if self._eval is not None and (step % config.eval_every_n_steps == 0 or step == self.total_steps):
            self.evaluations.append({"step": step, **self.evaluate()})
            if self.evaluations[-1]["total"] < self._best_loss:
                self._best_loss, self._best_weights = self.evaluations[-1]["total"], self._weights()
                self._save(checkpoints.BEST)
        if step % config.save_every_n_steps == 0:
            self._save(f"checkpoint_step_{step}")
        if step % config.log_every_n_steps == 0 and self.is_main:
            logger.info("step %d of %d: %s", step, self.total_steps, progress.history[-1])
        for callback in self.callbacks:
            callback(self, dict(progress.history[-1]), step)

    def _check_epoch(self) -> None:
        progress = self._progress
        total = fmean(map(self._fixed_total, progress.history[-self.steps_per_epoch :]))
        for alert in guardrails.alerts(total, progress.epoch_scores):
            progress.alerts.append(f"epoch {self.step // self.steps_per_epoch}: {alert}")
            if self.is_main:
                logger.warning(progress.alerts[-1])
        progress.epoch_scores = guardrails.tally()

    def _fixed_total(self, losses: Losses) -> float:
        return sum(self._start_weights.get(term, 1.0) * loss for term, loss in losses.items() if term != "total")

    def _on_device(self, batch: Batch) -> Batch:
        return batch if self.accelerator.device.type == "cpu" else send_to_device(batch, self.accelerator.device)

    def _weights(self) -> checkpoints.Weights:
        weights = {name: value.to("cpu", copy=True).contiguous() for name, value in self.model.state_dict().items()}
        if not all(parameter.isfinite().all() for parameter in self._parameters):
            raise NonFiniteOutput(f"Training stopped: the weights are not finite after step {self.step}")
        return weights

    def _describe_run(self) -> dict[str, Any]:
        run = self.config.model_dump(exclude=_FREE_ON_RESUME) | {
            "number of processes": self.accelerator.num_processes,
            "data": [examples and examples.checksum() for examples in (self._train, self._eval)],
            "model": {name: value.shape for name, value in self.model.state_dict().items()},
            "loss weights": [self._start_weights, self._thresholds],
        }
        return json.loads(json.dumps(run))

    def _save(self, name: str) -> None:
        if self.config.output_dir is None:
            return
        if self.is_main:
            scaler = self.accelerator.scaler
            optimizer = {"adamw": self.optimizer.state_dict(), "scaler": scaler.state_dict() if scaler else {}}
            checkpoints.write(self.config.output_dir / name, self._run, self._progress, self._weights(), optimizer)
        self.accelerator.wait_for_everyone()

    def _resume(self) -> None:
        output_dir = self.config.output_dir
        if output_dir is None or (folder := checkpoints.newest(output_dir)) is None:
            return
        if changed := checkpoints.changed(output_dir, self._run):
            raise Conflict(f"{folder} is from a run with other {', '.join(changed)}: restore them, or start afresh")
        self._progress = checkpoints.read_progress(folder)
        self.model.load_state_dict(checkpoints.read_weights(folder))
        optimizer = checkpoints.read_optimizer(folder)
        self.optimizer.load_state_dict(optimizer["adamw"])
        if self.accelerator.scaler and optimizer["scaler"]:
            self.accelerator.scaler.load_state_dict(optimizer["scaler"])
        if (best := output_dir / checkpoints.BEST).exists():
            self._best_loss = checkpoints.read_progress(best).evaluations[-1]["total"]
            self._best_weights = checkpoints.read_weights(best)
        self.accelerator.wait_for_everyone()


def _terms(outputs: Batch) -> Batch:
    if terms := {name: loss for name, loss in outputs.items() if name.startswith("l_")}:
        return terms
    raise InvalidInput(f"The model must return losses under keys that start with l_, but gave {', '.join(outputs)}")


def _require_finite(values: Losses, when: str) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise NonFiniteOutput(f"Training stopped: {name} is {value} {when}. Try a lower learning_rate")
