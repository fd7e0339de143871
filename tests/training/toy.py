"""A small noisy classifier, and a script that trains it: `toy.py OUTPUT_DIR[@STEP_TO_DIE_AT]...`."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from lasttoken.training.config import TrainerConfig
from lasttoken.training.data import TensorRows
from lasttoken.training.trainer import Trainer


class Toy(nn.Module):
    def __init__(self, width=6, dropout=0.2):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(width, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 1))
        self.loss_weights = {"l_binary": 1.0, "l_brier": 0.3}
        self.loss_thresholds = {"l_binary": 2.0, "l_brier": 0.001}

    def forward(self, batch):
        logits = self.head(batch["state"]).squeeze(1).float()
        return {
            "l_binary": functional.binary_cross_entropy_with_logits(logits, batch["label"]),
            "l_brier": functional.mse_loss(logits.sigmoid(), batch["label"]),
            "scores": logits.sigmoid(),
        }


def rows(size=96, seed=0, width=6):
    random = torch.Generator().manual_seed(seed)
    label = (torch.arange(size) % 2).float()
    return TensorRows(
        state=torch.randn(size, width, generator=random) + label[:, None],
        label=label,
        group=torch.arange(size) // 2,
        length=torch.randint(1, 30, (size // 2,), generator=random).repeat_interleave(2),
    )


def trainer(model=None, callbacks=None, train=None, **settings):
    quick = {"num_epochs": 5, "warmup_steps": 3, "learning_rate": 0.02, "eval_every_n_steps": 4}
    config = TrainerConfig(**quick | {"save_every_n_steps": 7, "device": "cpu"} | settings)
    return Trainer(model or Toy(), train or rows(), rows(40, seed=1), config, callbacks)


def main(output_dir, die_at=0):
    def die(running, losses, step):
        if step == int(die_at):
            running.accelerator.wait_for_everyone()
            os.kill(os.getpid(), signal.SIGKILL)

    steps = []
    running = trainer(callbacks=[die, lambda _, losses, step: steps.append(step)], output_dir=output_dir)
    running.train()
    ending = {"weights": running.model.state_dict(), "steps": steps, "processes": running.accelerator.num_processes}
    torch.save(ending, Path(output_dir) / f"ending{running.accelerator.process_index}.pt")


if __name__ == "__main__":
    # Several runs in one process, since importing torch takes longer than they do.
    for run in sys.argv[1:]:
        main(*run.split("@"))
